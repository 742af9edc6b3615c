"""Every block of commands, Python and TOML in the docs, run on shortened copies of the examples."""

import re
import shlex
import shutil
import tomllib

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
from stored_runs import summary

# These take minutes, so only their flags and files are checked.
LONG = re.compile(r"--profile thorough|fashion_mnist|femnist|sweeps/(scaling|adaptive)")


@pytest.fixture(autouse=True)
def short_search(monkeypatch):
    monkeypatch.setitem(PROFILES, "quick", Budget(0.5))


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text(encoding="utf-8"))


def pages_with(language):
    having = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", having, ids=lambda page: page.name)


@pages_with("sh")
@pytest.mark.slow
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
            names["verdicts"].ok and fedbound.verify(claims=[names["agreement_is_bounded"]]).ok
        ),
        "proofs.md": lambda: names["proof"].ratio == pytest.approx(0.54036, rel=1e-4),
        "worst-cases.md": lambda: names["worst"].ratio == pytest.approx(1 / 18, rel=1e-3),
        "data.md": lambda: (names["guesses"] == names["y"]).float().mean() > 0.75,
        "training.md": lambda: (
            names["trained"].scores["test_auc"] > 0.9
            and (names["public"] / "privacy.json").exists()
        ),
        "convergence.md": lambda: (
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
