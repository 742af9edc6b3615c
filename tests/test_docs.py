"""The docs agree with the code, and the example files run."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest

import fedbound
from fedbound.sim.config.file import read_config
from fedbound.sim.store.folder import read_run

from builders import ROOT
from doc_tables import PAGES, regenerated
from source_files import pixels, png, write_idx_pair, write_images, write_leaf, write_tff

SOURCES = ROOT / "examples" / "sources"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_are_current(page):
    text = page.read_text(encoding="utf-8")
    assert text == regenerated(text), "run python tests/doc_tables.py"


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchors(target).count(anchor) == 1)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_to_one_heading(page):
    links = re.findall(r"\]\((?!https://)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    assert links
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_the_source_and_the_changelog_name_pages_that_exist():
    folders = "analysis", "benchmarks", "checks", "examples", "sim", "src", "theory"
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    text = "".join(file.read_text(encoding="utf-8") for file in [*files, ROOT / "CHANGELOG.md"])
    named = set(re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", text))
    assert named
    assert [link for link in named if not leads_somewhere(link, ROOT / "README.md")] == []


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    listed = re.findall(r"(?m)^\| \[.*?\]\(docs/(.*?)\)", prose(readme))
    assert sorted(listed) == [page.name for page in pages]


def test_ci_runs_the_readmes_test_command():
    *_, command, more = (ROOT / ".ci" / "run").read_text().splitlines()
    assert f"\n{command}\n" in (ROOT / "README.md").read_text(encoding="utf-8")
    assert more.endswith("tox -e slow,papers")


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.toml")), ids=lambda p: p.name)
def test_example_configs_run(path, tmp_path):
    tables = read_config(path).model_dump(exclude_none=True)
    tables["protocol"]["rounds"] = 12
    assert fedbound.check(fedbound.run(tables, tmp_path)).ok


def example_data(folder):
    """The files that examples/sources names, with a dozen clients of two rows."""
    x, y, owners = pixels(24, 8, 8), np.arange(24) % 2, [f"c{k // 2}" for k in range(24)]
    own = {name: slice(2 * k, 2 * k + 2) for k, name in enumerate(owners[::2])}
    flat = x.reshape(24, -1) / 255
    visits = pd.DataFrame({"clinic": owners, "age": flat[:, 0], "outcome": y})
    visits.to_csv(folder / "visits.csv", index=False)
    write_leaf(folder / "leaf.json", {k: (flat[r].tolist(), y[r].tolist()) for k, r in own.items()})
    write_tff(
        folder / "fed_emnist_train.h5", {k: {"pixels": x[r], "label": y[r]} for k, r in own.items()}
    )
    write_idx_pair(folder / "idx", "train", x, y)
    write_images(folder / "femnist.parquet", [png(image) for image in x], owners, y)
    np.savez(folder / "arrays.npz", x=flat, y=y, client=owners)


@pytest.mark.parametrize("name", [path.name for path in sorted(SOURCES.glob("*.toml"))])
def test_each_kind_of_source_runs_from_its_example(name, tmp_path):
    shutil.copytree(SOURCES, tmp_path, dirs_exist_ok=True)
    example_data(tmp_path)
    tables = read_config(tmp_path / name).model_dump(exclude_none=True)
    tables["protocol"] |= {"rounds": 1, "cohort_size": 2, "local_steps": 2, "noise_at": "server"}
    if name == "idx.toml":
        tables["data"] |= {"source": str(tmp_path / "idx"), "clients": 12}
    run = fedbound.run(tables, tmp_path / "run")
    assert (read_run(run).summary.clients, fedbound.check(run).ok) == (12, True)


@pytest.mark.slow
def test_the_open_question_can_be_put_to_the_search():
    verdicts = fedbound.verify(
        claims=ROOT / "examples" / "small_server_step.py", only="eq26-tilde-small-step"
    )
    assert verdicts.ok
    assert verdicts.claims[0].assumptions[-1] == "η_g ≤ 1"


def test_the_readmes_claim_is_the_example():
    (shown,) = re.findall(r"(?s)```py\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert (ROOT / "examples" / "my_proof.py").read_text(encoding="utf-8").endswith(shown)
    assert shown.count("\n") <= 10
