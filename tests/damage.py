"""Hypothesis strategies that spoil a valid config or file a little."""

import copy
import datetime
import json
import math
import re
from typing import Annotated

from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from fedbound.sim.config.file import sections

NUMBERS = [0, 1, 2, 3, -1, 0.5, 0.999999999, 1e-6, 1e-30, 1e-45, 5e-324, -0.0, 1e30, -1e30, 1e39]
NUMBERS += [1e6, 1e308, math.inf, math.nan, 2**31, 2**63 - 1, 2**63, 10**400]
TEXTS = ["", " ", "0", "1e3", "a\nb", "a\0b", "é", "~nobody/x", "<x>", "[/b]", ":", "x.py:f", "."]
TEXTS += ["x" * 5000, "label", "client", "x", "digits", "mlp", "cnn", "cuda", "cpu"]
OTHERS = [True, [], {}, [[]], {"a": 1}, [1, "a"], [[1.0], [2.0, 3.0]], datetime.date(2020, 1, 1)]
ANYTHING = st.sampled_from([*NUMBERS, *TEXTS, *OTHERS])
# Within their limits these may ask for hours of honest work, so they are small or beyond them.
SIZES = "rounds replicates local_steps batch_size dimension clients hidden"
ENTANGLED = "format device data model objective protocol counterexample source kind tensor_sizes"
TOKENS = [b"", b",", b";", b"\t", b"\n", b"\r", b'"', b"\0", b"\xff", b"-1", b"1e999", b"nan", b"["]
TOKENS += [
    b"]",
    b"{}",
    b"null",
    b"true",
    b"=",
    b".",
    b"9" * 30,
    b"\xef\xbb\xbf",
    b"\xff\xff\xff\x7f",
]


def _values(key, field):
    """Those that pass the key's own rules, and so reach further, and those that do not."""
    numbers = [1, 2, 3, 5, 0, -1, 10**8 + 1, 2**63] if key in SIZES.split() else NUMBERS
    words = re.findall(r"'([^']+)'", str(field.annotation))
    lists = [[value] * n for value in [*numbers, *TEXTS] for n in (1, 2)]
    grids = [[[value, 1], [1, value], [0, -value]] for value in numbers]
    texts = TEXTS[:3] if key in SIZES.split() else TEXTS
    rules, fitting, unfit = TypeAdapter(Annotated[field.annotation, field]), [], []
    for value in [*numbers, *words, *texts, *lists, *grids, *OTHERS]:
        try:
            rules.validate_python(value)
            fitting.append(value)
        except (ValidationError, OverflowError):
            unfit.append(value)
    return st.sampled_from(fitting or unfit), st.sampled_from(unfit)


FIELDS = {
    (table, key): _values(key, field)
    for table, schema in sections()
    for key, field in schema.model_fields.items()
}


@st.composite
def changed_tables(draw, tables):
    tables, rng = copy.deepcopy(tables), draw(st.randoms(use_true_random=True))
    places = [(table, key) for table, key in FIELDS if not table or table in tables]
    if rng.random() < 0.9:  # mostly the keys that can change alone
        places = [(table, key) for table, key in places if key not in ENTANGLED.split()]
    for table, key in rng.sample(places, rng.choice([1, 1, 2, 2, 3, 4])):
        within = tables.get(table) if table else tables
        if isinstance(within, dict) and rng.random() < 0.05:
            within.pop(key, None)
        elif isinstance(within, dict):
            within[key] = copy.deepcopy(draw(FIELDS[table, key][rng.random() < 0.1]))
            if key == "target_epsilon":
                within.pop("noise_multiplier", None)
    if rng.random() < 0.03:
        tables[draw(st.sampled_from(TEXTS))] = 1
    return tables


@st.composite
def sweep_tables(draw):
    """Axes of mostly valid values, perhaps in variants, perhaps tuned."""
    rng, used = draw(st.randoms(use_true_random=True)), []
    places = [place for place in FIELDS if place[0] in ("", "protocol", "objective")]
    places = [(table, key) for table, key in places if key not in [*ENTANGLED.split(), "sweep"]]

    def axes(count):
        chosen = {".".join(filter(None, p)): FIELDS[p] for p in rng.sample(places, count)}
        used.extend(chosen)
        return {
            key: draw(
                st.lists(
                    values[0] | values[rng.random() < 0.2], min_size=1, max_size=3, unique_by=str
                )
            )
            for key, values in chosen.items()
        }

    sweep = axes(rng.choice([1, 1, 2]))
    if rng.random() < 0.4:
        sweep["variant"] = {name: axes(rng.choice([0, 1])) for name in rng.sample(TEXTS, 2)}
    if rng.random() < 0.3:
        sweep["tune"] = {"keys": used[:1]}
    if rng.random() < 0.05:
        sweep[rng.choice(["variant", "tune", "seed"])] = draw(ANYTHING)
    return sweep


@st.composite
def changed_bytes(draw, content):
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, 2**32)) * 2654435761 % (len(content) + 1)  # not mostly the ends
        how = draw(
            st.sampled_from(["flip", "flip", "word", "word", "insert", "write", "cut", "twice"])
        )
        token, words = draw(st.sampled_from(TOKENS)), list(re.finditer(rb"[\w.-]+", content))
        if how == "flip" and at < len(content):
            end, token = at + 1, bytes([content[at] ^ draw(st.integers(1, 255))])
        elif how == "word" and words:
            at, end = words[at % len(words)].span()
        elif how == "twice":
            end, token = at, content[at : at + draw(st.integers(1, 40))]
        else:
            end = {"insert": at, "cut": len(content)}.get(how, at + len(token))
        content = content[:at] + token + content[end:]
    return content


@st.composite
def changed_json(draw, content):
    """Still JSON, with one value at any depth replaced or gone."""
    top = within = json.loads(content)
    while True:
        key = draw(
            st.sampled_from(list(within if isinstance(within, dict) else range(len(within))))
        )
        if not (isinstance(within[key], dict | list) and within[key] and draw(st.integers(0, 4))):
            break
        within = within[key]
    within[key] = draw(st.none() | ANYTHING)
    if not draw(st.integers(0, 5)):
        del within[key]
    return json.dumps(top, default=str).encode()
