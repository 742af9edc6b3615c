"""The docs agree with the code, and their examples run."""

import re

import pytest

import fedbound
from fedbound.sim.config_file import read_config

from builders import ROOT
from doc_tables import PAGES, regenerated


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_are_current_and_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    assert text == regenerated(text), "run python tests/doc_tables.py"
    links = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_ci_runs_the_readmes_test_command():
    command = (ROOT / ".ci" / "run").read_text().splitlines()[-1]
    assert command in (ROOT / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.toml")), ids=lambda p: p.name)
def test_example_configs_run(path, tmp_path):
    tables = read_config(path).model_dump(exclude_none=True)
    tables["protocol"]["rounds"] = 12
    assert fedbound.check(fedbound.run(tables, tmp_path)).ok


def test_the_guides_claim_holds():
    guide = (ROOT / "docs" / "claims.md").read_text(encoding="utf-8")
    names = {}
    for block in re.findall(r"(?s)```python\n(.*?)```", guide):
        exec(block, names)
    assert names["verdicts"].ok


def test_the_open_question_can_be_put_to_the_search():
    verdicts = fedbound.verify(
        claims=ROOT / "examples" / "small_server_step.py", only="eq26-tilde-small-step"
    )
    assert verdicts.ok
    assert verdicts.claims[0].assumptions[-1] == "η_g ≤ 1"
