"""Choosing claims by paper and by id."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

import fedbound
from fedbound.checks.judging.paper import paper
from fedbound.checks.judging.results import Result, read_verdicts
from fedbound.checks.papers import FIRST_PAPER, library
from fedbound.checks.search.loop import PROFILES, Budget
from fedbound.checks.selection import name_papers, select

from builders import CLAIMS, ROOT, assert_refused, command, separable


@pytest.fixture
def other(monkeypatch):
    """A library of the first paper and one more, which has a false claim and a true one."""
    claims = {
        name: replace(CLAIMS[ours], id=f"other-{name}")
        for name, ours in (("false", "eq16"), ("true", "eq14"))
    }
    made = paper("other", [claims], title="Other", read="Nothing.", summary="Half stands.")
    papers = {FIRST_PAPER: library()[FIRST_PAPER], "other": made}
    monkeypatch.setattr("fedbound.checks.selection.library", lambda: papers)
    return [claim.id for claim in made.claims]


def ids(*choice):
    return [claim.id for claim in select(*choice)]


def test_papers_are_chosen_by_name(other):
    assert ids(None, None) == list(CLAIMS)
    assert ids(None, None, " Other") == other == list(fedbound.ledger("other"))
    for both in "all", "other,blur-lus", ["other", "blur-lus", "other"]:
        assert ids(None, None, both) == [*CLAIMS, *other]
    assert ids(None, "other-true,eq14") == ["eq14", "other-true"]
    assert ids([replace(CLAIMS["eq14"], id="mine")], None, "other") == [*other, "mine"]


def test_a_wrong_name_gets_the_choices(other, tmp_path):
    out = tmp_path / "out"
    for name in "otter", "", "all,otter":
        assert_refused(command("verify", "--paper", name, "--out", out), "blur-lus, other or all")
    wrong = command("verify", "--paper", "other", "--only", "eq24", "--out", out)
    assert_refused(wrong, "no claim of other has the id eq24", "other-true")
    assert not out.exists()


def test_a_users_variant_is_not_the_papers():
    variant = replace(CLAIMS["eq14"], assumes=(), expected="refuted")
    assert [c.paper for c in select([variant, CLAIMS["eq16"]], None)] == ["", FIRST_PAPER]


def test_every_command_finds_another_papers_claim(other, tmp_path, monkeypatch):
    monkeypatch.setitem(PROFILES, "quick", Budget(0.5))
    search, run = tmp_path / "search", tmp_path / "run"
    assert command("verify", "--only", "other-false", "--out", search).exit_code == 0
    (stored,) = json.loads((search / "verdicts.json").read_text())["claims"]
    assert (stored["paper"], stored["verdict"]) == ("other", "refuted")
    assert command("replay", search / stored["counterexample"]).exit_code == 0
    fedbound.run(separable(), run)
    for choice, found in (("--paper", "other"), other), (("--only", other[1]), other[1:]):
        assert command("check", run, *choice).exit_code == 0
        assert [result.id for result in read_verdicts(run).claims] == found


def test_verdicts_from_before_there_were_papers_are_the_first_papers(tmp_path):
    shutil.copytree(ROOT / "tests" / "format1" / "verify", tmp_path, dirs_exist_ok=True)
    stored = json.loads((tmp_path / "verdicts.json").read_text())
    stored["claims"][0]["source"] = ""  # a user's, with the same id
    stored["claims"][1]["paper"] = ""
    (tmp_path / "verdicts.json").write_text(json.dumps(stored))
    name_papers(verdicts := read_verdicts(tmp_path))
    assert [result.paper for result in verdicts.claims] == ["", "", FIRST_PAPER]


def test_ids_are_unique_in_the_library():
    every = [claim.id for one in library().values() for claim in one.claims]
    assert every == list(fedbound.ledger("all"))


def test_importing_loads_only_the_first_paper():
    code = "import sys, fedbound._cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    papers = {name.split(".")[3] for name in loaded if name.startswith("fedbound.checks.papers.")}
    assert (papers, "torch" in loaded) == ({"blur_lus"}, False)


def test_each_paper_has_its_modules_name():
    assert [one.name for one in library().values()] == list(library())


def test_an_id_loads_its_own_paper_and_no_other():
    wanted = next(claim.id for claim in library()["local-gd"].claims)
    code = "import sys; from fedbound.checks.selection import select\n"
    code += f"select(None, 'eq16,{wanted}'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    papers = {name.split(".")[3] for name in loaded if name.startswith("fedbound.checks.papers.")}
    assert papers - {"_shared"} == {"blur_lus", "local_gd"}


@pytest.mark.slow
def test_the_run_on_digits_is_the_first_papers_alone(other, tmp_path, monkeypatch):
    monkeypatch.setattr("fedbound._verify_job.falsify", lambda c, *_: Result.of(c, c.expected))
    assert fedbound.verify(tmp_path / "other", paper="other", workers=1).runs == {}
    verdicts = fedbound.verify(tmp_path / "all", paper="all", workers=1)
    assert [result.id for result in verdicts.runs["runs/digits"].claims] == list(CLAIMS)
    assert fedbound.check(tmp_path / "all" / "runs" / "digits") == verdicts.runs["runs/digits"]
