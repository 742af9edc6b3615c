"""Every block of commands, Python and TOML in the docs is run.

The tutorials are followed as they stand, in an empty folder. The other pages get shortened copies
of the examples.
"""

import json
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pandas as pd
import pytest
import torch
import typer

import fedbound
from fedbound._cli import app
from fedbound.analysis.sweep.grid import parse_grid
from fedbound.checks.search.loop import PROFILES, Budget
from fedbound.sim.config.file import parse_config

from builders import ROOT, command, digits
from doc_tables import PAGES
from replays import keys_from
from stored_runs import summary

# These take minutes, so only their flags and files are checked.
LONG = re.compile(r"--profile thorough|fashion_mnist")
DOCS = ROOT / "docs"


@pytest.fixture
def short_search(monkeypatch):
    monkeypatch.setitem(PROFILES, "quick", Budget(0.5))


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text(encoding="utf-8"))


def pages_with(language):
    having = [page for page in PAGES if blocks(page, language) and "tutorial" not in page.name]
    return pytest.mark.parametrize("page", having, ids=lambda page: page.name)


@pages_with("sh")
@pytest.mark.slow
@pytest.mark.usefixtures("short_search")
def test_commands(page, tmp_path, monkeypatch, in_process_sweeps):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for config in tmp_path.rglob("*.toml"):
        short = re.sub(r"(?m)^rounds = \d+", "rounds = 12", config.read_text(encoding="utf-8"))
        config.write_text(short, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    unwritten = set()  # the folders of commands that were not run
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *arguments = shlex.split(line, comments=True) or [""]
        assert [a for a in arguments if a.endswith((".py", ".toml")) and missing(a)] == []
        if program == "fedbound" and (LONG.search(line) or unwritten.intersection(arguments)):
            name, *rest = arguments
            assert typer.main.get_command(app).commands[name].make_context(name, rest).params
            unwritten.update(re.findall(r"--out (\S+)", line))
        elif program == "fedbound":
            result = command(*arguments, *["--trials", 3000] * (arguments[0] == "audit"))
            assert result.exit_code == int("exits 1" in line), (line, result.output)


def missing(path):
    return not ((ROOT / path).exists() or ROOT.cwd().joinpath(path).exists())


@pages_with("python")
@pytest.mark.usefixtures("short_search")
def test_python(page, tmp_path, monkeypatch):
    names = {}
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    shutil.copytree(ROOT / "examples", "examples")
    for block in blocks(page, "python"):
        exec(block, names)
    outcomes = {
        "README.md": lambda: (
            blocks(page, "python")[0].count("\n") <= 10
            and (names["guesses"] == pd.read_csv("examples/loans.csv")["repaid"]).mean() > 0.8
        ),
        "algorithms.md": lambda: summary(names["run"])["final_test_accuracy"] > 0.7,
        "claims.md": lambda: (
            names["verdicts"].ok
            and fedbound.verify(claims=[names["agreement_is_bounded"]]).ok
            and names["worst"].ratio == pytest.approx(1 / 18, rel=1e-3)
        ),
        "proofs.md": lambda: names["proof"].ratio == pytest.approx(0.54036, rel=1e-4),
        "data.md": lambda: (names["guesses"] == names["y"]).float().mean() > 0.75,
        "commands.md": lambda: (
            names["predicted"].grad_sq.total[-1] == pytest.approx(names["predicted"].floor.total)
        ),
    }
    assert outcomes[page.name]()


@pages_with("toml")
def test_toml(page):
    for block in blocks(page, "toml"):
        tables = digits() | tomllib.loads(block)
        tables["data"]["validation_fraction"] = 0.1
        assert parse_grid(tables).trials if "sweep" in tables else parse_config(tables).data


@pytest.mark.slow
def test_the_text_example(tmp_path, monkeypatch):
    """A folder with the pretrained model's name holds a tiny model in its place."""
    import tokenizers
    import transformers

    monkeypatch.chdir(tmp_path)
    words = {word: k for k, word in enumerate(["fix", "add", "the", "test", "docs"])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="the"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
    for part in (
        transformers.PreTrainedTokenizerFast(tokenizer_object=splitter),
        transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(words), **sizes)),
    ):
        part.save_pretrained("distilbert/distilgpt2")
    names = {
        "texts": ["fix the test", "add docs"] * 400,
        "authors": [k // 2 for k in range(800)],
    }
    (block,) = blocks(DOCS / "data.md", "py")
    exec(block.replace('"rounds": 40', '"rounds": 2'), names)
    tokens = torch.tensor([[0, 2, 3]])
    torch.testing.assert_close(names["model"](tokens).logits, names["trained"].model(tokens).logits)


def follow(page, capsys):
    """Do what a tutorial says, and find each line of its `output` blocks in what was printed.

    A block whose first line is a comment with a file's name is saved as that file. Any number
    may stand for one that is shown, so the tests below check those on which the text rests.
    """

    def plain(text):
        return re.sub(r"\d[\d.,]*(e-\d+)?", "0", " ".join(text.split()))

    names, printed = {}, ""
    for language, block in re.findall(r"(?s)```(\w+)\n(.*?)```", page.read_text(encoding="utf-8")):
        if file := re.match(r"# (\w+\.(py|toml))\n", block):
            Path(file[1]).write_text(block, encoding="utf-8")
        elif language == "python":
            exec(block, names)
            printed = capsys.readouterr().out
        elif language == "sh":
            printed = ""
            for line in block.splitlines():
                program, *arguments = shlex.split(line, comments=True)
                result = command(*arguments)
                assert (program, result.exit_code) == ("fedbound", int("exits 1" in line))
                printed += result.output
        elif language == "output":
            absent = [line for line in block.splitlines() if plain(line) not in plain(printed)]
            assert absent == [], printed
    named = re.findall(r"`(runs/[\w./-]+)`", page.read_text(encoding="utf-8"))
    assert [path for path in named if not Path(path).exists()] == []
    return names


@pytest.mark.slow
def test_the_researchers_tutorial(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    follow(DOCS / "tutorial-researcher.md", capsys)
    # The text describes this counterexample, and quotes these limits on the best constant.
    found = tomllib.loads(Path("runs/closer/counterexamples/closer.toml").read_text("utf-8"))
    assert found["objective"]["shape"] == "quadratic"
    assert [len(row) for row in found["objective"]["weights"]] == [1, 1]
    worst = json.loads(Path("runs/worst/worst-case.json").read_text("utf-8"))
    assert 0.49 <= 4 * worst["ratio"] <= 4 * worst["upper"] <= 0.51
    for folder, ratio in ("proof", 0.1271), ("pulled-proof", 0.1291):
        proof = json.loads(Path("runs", folder, "proof.json").read_text("utf-8"))
        assert proof["ratio"] == pytest.approx(ratio, abs=1e-4)


@pytest.mark.slow
def test_the_engineers_tutorial(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with keys_from(0):
        names = follow(DOCS / "tutorial-engineer.md", capsys)
    trained = names["trained"]
    assert trained.scores["test_accuracy"] > trained.baseline["test_accuracy"] + 0.04
    guarantee = json.loads(Path("loans-public/privacy.json").read_text("utf-8"))
    assert guarantee["epsilon"] <= 1 < guarantee["together"]["epsilon"] < 2
