"""A document as LaTeX for pdflatex: ASCII only, and no command that the text itself supplied."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from fedbound.analysis.report import notation
from fedbound.analysis.worked import document as doc

_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{amsmath,amssymb,array,graphicx,longtable}
\setlength{\parindent}{0pt}
\setlength{\parskip}{1ex}
\setlength{\tabcolsep}{4pt}
\setcounter{LTchunksize}{1000}
\raggedright
\begin{document}"""
_COMMANDS = (
    "≤leq ≥geq ≠neq ≈approx ∈in →to ←gets ∝propto ±pm ×times ∘circ ÷div √surd ∇nabla ∂partial "
    "⟨langle ⟩rangle ‖Vert |vert ∞infty ∑Sigma ∏Pi ℓell ϵepsilon εvarepsilon ϕphi φvarphi λlambda "
    "ΛLambda ςvarsigma ⌊lfloor ⌋rfloor ⌈lceil ⌉rceil …ldots ∀forall ∃exists ⇒Rightarrow ≪ll ≫gg "
    "≲lesssim ⊂subset ⊤top ≡equiv ∼sim ~sim \\backslash {{ }} $$ %% ## && __"
)
_MATH = {pair[0]: f"\\{pair[1:]} " for pair in _COMMANDS.split()}
_MATH |= {"−": "-", "<": "<", ">": ">", "*": "*", "·": r"\cdot\allowbreak ", "^": r"\hat{\ }"}
_MATH |= {"′": "{}'", "″": "{}''", "ᵀ": r"{}^{\top}", "𝔼": r"\mathbb{E}", "ℝ": r"\mathbb{R}"}
_MATH |= dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True))
_TEXT = {"-": "-{}", "[": "{[}", "]": "{]}", "`": r"\`{}", '"': "''", "’": "'", "‘": "`"}
_TEXT |= {"–": "--", "—": "---", "“": "``", "”": "''", "ß": r"\ss{}", "ø": r"\o{}", "_": r"\_"}
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0307\u0308\u030c",
        ("grave", "acute", "hat", "tilde", "bar", "dot", "ddot", "check"),
        strict=True,
    )
)
_SIGNS = {"<=": "≤", ">=": "≥", "!=": "≠"}
_SUBSCRIPT = re.compile(r"((?<![A-Za-z_])[A-Za-z]|[Α-ω])_(?:\{([^{}]*)\}|([A-Za-z]|\d+)(?![a-z_]))")
_STAR = re.compile(r"(?<=[xfζ])\*(?=²|‖(?![A-Za-zΑ-ω∇(]))")  # the notation reads these as products
_LINE = 105  # characters of a table that fit across the page


def latex(blocks: Iterable[doc.Block]) -> str:
    return "\n\n".join([_PREAMBLE, *map(_block, blocks), "\\end{document}\n"])


def _block(block: doc.Block) -> str:
    match block:
        case doc.Heading(text, level):
            return f"\\{'sub' * (level - 1)}section*{{{_line(text)}}}"
        case doc.Paragraph(text):
            return _line(text)
        case doc.Items(lines):
            items = "".join(f"\\item{{}} {_line(line)}\n" for line in lines)
            return f"\\begin{{itemize}}\\setlength{{\\itemsep}}{{0pt}}\n{items}\\end{{itemize}}"
        case doc.Table():
            return _table(block)
        case doc.Listing(text):
            rows = ("~".join(map(_escaped, row.split(" "))) for row in text.splitlines())
            return "{\\small\\ttfamily\n" + "\\\\\n".join(rf"\mbox{{}}{r}" for r in rows) + "\\par}"
        case doc.Picture(file, caption):
            if not re.fullmatch(r"[\w .+-]+", file, re.ASCII):  # TeX could not open it
                return _line(("See ", doc.Code(file), f". {caption}"))
            shown = rf"\includegraphics[width=\linewidth]{{{file}}}"
            return rf"\parbox{{\linewidth}}{{{shown}\par {_line(caption)}}}"


def _table(table: doc.Table) -> str:
    """Too wide a table gives each column its longest word, and shares out the rest."""
    columns = [
        ["".join(doc.spans(c)) for c in cells]
        for cells in zip(table.header, *table.rows, strict=True)
    ]
    full = [max(map(len, cells)) for cells in columns]
    room, size, layout = _LINE - 2 * len(full), "small", "l" * len(full)
    if sum(full) > room:
        least = [max(map(len, " ".join(cells).split()), default=0) + 1 for cells in columns]
        least = [max(one, min(most // 3, 30)) for one, most in zip(least, full, strict=True)]
        spare = max(0, room * 1.1 - sum(least)) / sum(full)
        widths = [min(most + 1, one + spare * most) for one, most in zip(least, full, strict=True)]
        size = ("footnotesize", "scriptsize", "tiny")[
            (sum(least) > room) + (sum(least) > 1.3 * room)
        ]
        free = rf"\dimexpr\linewidth-{2 * len(full)}\tabcolsep\relax"
        layout = "".join(
            rf">{{\raggedright\arraybackslash}}p{{{w / sum(widths):.3f}{free}}}" for w in widths
        )
    first, *rest = (" & ".join(map(_line, row)) + r" \\" for row in (table.header, *table.rows))
    lines = rf"{first}* \cline{{1-{len(full)}}}\noalign{{\nobreak}}", *rest, r"\end{longtable}}"
    return "\n".join([rf"{{\{size}\begin{{longtable}}[l]{{{layout}}}", *lines])


def _line(line: doc.Line) -> str:
    return "".join(
        rf"\texttt{{{_escaped(span)}}}" if isinstance(span, doc.Code) else _text(span)
        for span in doc.spans(line)
    )


def _text(text: str) -> str:
    try:
        passages = list(notation.passages(notation.read(_STAR.sub("^{*}", text))))
    except notation.UnreadableError:
        return _prose(text)
    return "".join(
        rf"\({_formula(items)}\)" if is_formula else _prose("".join(i.text for i in items))
        for is_formula, items in passages
    )


def _prose(text: str) -> str:
    text, parts, done = text.replace("^{*}", "*"), list[str](), 0
    for found in _SUBSCRIPT.finditer(text):
        base, index = _in_math(found[1]), _in_math(found[2] or found[3] or "")
        parts += _escaped(text[done : found.start()]), rf"\({base}_{{{index}}}\)"
        done = found.end()
    return "".join(parts) + _escaped(text[done:])


def _formula(items: Sequence[notation.Item]) -> str:
    shown, scripts, rest = "", "", list(items)
    while rest:
        kind, text, inner = rest.pop(0)
        if kind in ("lowered", "raised"):
            mark, written = "_^"[kind == "raised"], unicodedata.normalize("NFKC", text.lstrip("_^"))
            script = _in_math(written) or (_formula(rest.pop(0).inner) if rest else "")
            shown += "{}" * (mark in scripts) + f"{mark}{{{script}}}"
            scripts += mark
            continue
        scripts = ""
        if kind == "group":
            left, right = _in_math(text[0]), _in_math(text[-1])
            shown += rf"\mathopen{{{left}}}{_formula(inner)}\mathclose{{{right}}}"
        elif kind in ("word", "number") or (kind == "operator" and text.isascii()):
            shown += rf"\text{{{_escaped(text)}}}"
        else:
            shown += r"\," if kind == "space" else _in_math(_SIGNS.get(text, text))
    return shown


def _escaped(text: str) -> str:
    return "".join(
        _TEXT.get(c) or (c if _is_plain(c) else rf"\({_symbol(c)}\)") for c in _characters(text)
    )


def _in_math(text: str) -> str:
    return "".join(map(_symbol, _characters(text)))


def _characters(text: str) -> list[str]:
    """Each with its accents."""
    return re.findall(".[\u0300-\u036f]*", re.sub(r"[\s\x00-\x1f]", " ", text))


def _is_plain(character: str) -> bool:
    return character.isascii() and character.isprintable() and character not in _MATH


def _symbol(character: str) -> str:
    """In math mode. What no standard font has is given by its code point."""
    if character in _MATH or _is_plain(character):
        return _MATH.get(character, "{}'" if character == "'" else character)
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if marks and marks[-1] in _ACCENTS:
        return rf"\{_ACCENTS[marks[-1]]}{{{_symbol(''.join([letter, *marks[:-1]]))}}}"
    script = {"<sup": "^", "<sub": "_"}.get(unicodedata.decomposition(letter)[:4])
    if script and not marks:
        return f"{{}}{script}{{{_in_math(unicodedata.normalize('NFKC', letter))}}}"
    if not marks and ("α" <= letter <= "ω" or "Α" <= letter <= "Ρ" or "Σ" <= letter <= "Ω"):
        name = unicodedata.name(letter).split()[-1]
        return f"\\{name.title() if letter.isupper() else name.lower()} "
    return "".join(rf"\text{{[U+{ord(c):04X}]}}" for c in character)
