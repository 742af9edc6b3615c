"""The commands: exit statuses, messages, and what they leave on disk."""

import json
import subprocess
import sys

import pytest

from fedbound.sim.config.file import read_config

from builders import DIGITS, ROOT, assert_refused, command

GOOD = DIGITS.read_text()
STUCK = ROOT / "examples" / "stuck.toml"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("clip_norm", "clip_nrom", "unknown key protocol.clip_nrom. Did you mean clip_norm?"),
        ("[protocol]", "[protcol]", "Did you mean protocol?"),
        ("rounds = 200", "rounds = 200\nseed = 1", "Move it above the first [table]"),
        ("[data]", "blur = 1\n[data]", "Move it under [protocol]"),
        (
            "local_lr = 0.025",
            "local_lr = nan",
            "protocol.local_lr is nan but should be a finite number",
        ),
        ("clip_norm = 0.1", "clip_norm = inf", "protocol.clip_norm is inf"),
        (
            "clip_norm = 0.1",
            "clip_norm = -0.1",
            "protocol.clip_norm is -0.1 but should be positive",
        ),
        ("clip_norm = 0.1", "clip_norm = 0,1", "not valid TOML"),
        ("clip_norm = 0.1", "clip_norm = 0.1\nCLIP_NORM = 1", "clip_norm is given twice"),
        ("cohort_size = 20", "cohort_size = 101", "there are only 100 clients"),
        ("rounds = 200", "rounds = 200\nblur = 41", "lower blur to 40"),
        ("rounds = 200", "rounds = true", "should be a number"),
        ("rounds = 200", "rounds = 2.5", "valid integer"),
        ("rounds = 200", "rounds = 1e12", "at most 1e+06"),
        ("rounds = 200", "rounds = 200\ndelta = 1", "less than 1"),
        ("rounds = 200", 'rounds = 200\nsampling = "uniform"', "'poisson' or 'fixed'"),
        ("noise_multiplier = 1.0", "", "noise_multiplier is missing; give it, or target_epsilon"),
        ("rounds = 200", "rounds = 200\ntarget_epsilon = 8", "each fix the other"),
        ("rounds = 200", "rounds = 200\ndelta = 1e-40", "too small to compute"),
        ("clients = 100", "clients = 5000", "only 1438 training rows"),
        ("[data]", 'device = "cuda:99"\n[data]', "no such GPU"),
        ("[data]", "replicates = 1000000\n[data]", "over the limit"),
        ("[data]", "format = 2\n[data]", "format 2 is newer"),
        ("[data]", "format = 2.0\n[data]", "format 2 is newer"),
        ("[data]", '"a\\nb" = 1\n[data]', "unknown key a\\nb"),
        ("[data]", f'[model]\nkind = "{"x" * 300}.py:f"\n[data]', "no such file"),
        ("[data]", '[objective]\nshape = "huber"\nweights = [[1.0]]\n[data]', "exactly one of"),
        (
            "[data]",
            '[objective]\nshape = "huber"\nweights = [[1.0], [1.0, 2.0]]\n[data]',
            "2 rows of 1",
        ),
        (
            "[data]",
            '[objective]\nshape = "huber"\nweights = [[nan]]\n[data]',
            "objective.weights[0][0] is nan",
        ),
    ],
)
def test_a_bad_config_exits_2_with_one_message_and_writes_nothing(tmp_path, old, new, message):
    config = tmp_path / "bad.toml"
    config.write_text(GOOD.replace(old, new))
    assert_refused(command("run", config, "--out", tmp_path / "out"), "bad.toml", message)
    assert list(tmp_path.iterdir()) == [config]


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + GOOD,
        GOOD.replace("\n", "\r\n"),
        GOOD.upper(),
        GOOD.replace('"iid"', '" IID "').replace("200", '"200"'),
        GOOD.replace("200", "2e2"),
    ],
)
def test_a_config_as_people_save_it(tmp_path, saved):
    (tmp_path / "saved.toml").write_bytes(saved.encode())
    assert read_config(tmp_path / "saved.toml") == read_config(DIGITS)


def test_a_sweep_table_is_accepted(tmp_path):
    (tmp_path / "sweep.toml").write_text(
        STUCK.read_text() + '[sweep]\n"protocol.clip_norm" = [1, 2]\n'
    )
    assert command("run", tmp_path / "sweep.toml", "--out", tmp_path / "run").exit_code == 0


def test_a_grid_given_to_run_names_the_command_for_it(tmp_path):
    grid = ROOT / "examples" / "sweeps" / "clip_norm.toml"
    assert_refused(command("run", grid, "--out", tmp_path / "run"), "use `fedbound sweep`")


@pytest.mark.parametrize("name", ["check", "report"])
def test_a_folder_of_runs_points_to_one_of_them(tmp_path, name):
    assert command("run", STUCK, "--out", tmp_path / "stuck").exit_code == 0
    assert_refused(command(name, tmp_path), f"such as {tmp_path / 'stuck'}.")


def test_bad_paths_and_ids(tmp_path):
    out = tmp_path / "out"
    assert_refused(command("run", tmp_path / "none.toml", "--out", out), "none.toml")
    assert_refused(command("check", tmp_path), "not a run folder")
    assert_refused(command("report", tmp_path), "not a run folder")
    assert_refused(command("replay", STUCK), "names no claim")
    assert_refused(command("verify", "--only", "eq41", "--out", out), "no claim has the id eq41")
    assert_refused(command("verify", "--seed", -1, "--out", out), "seed")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "declares no claim"),
        ("\nimport nothing_of_the_kind", "line 2: ModuleNotFoundError"),
        ("def f(:", "SyntaxError"),
        ("from fedbound import claim\nclaim('a', per='step')", "per is 'step'"),
        (
            "from fedbound import claim\nboth = [claim('a')(len), claim('a')(len)]",
            "2 claims have the id a",
        ),
    ],
)
def test_a_bad_claims_file(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    assert_refused(
        command("verify", "--claims", tmp_path / "mine.py", "--out", tmp_path / "out"), message
    )
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert_refused(command("run", STUCK, "--out", tmp_path), "already exists")
    assert_refused(command("verify", "--out", tmp_path), "already exists")
    assert_refused(command("report", tmp_path, "--out", tmp_path / "notes.txt"), ".html")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_run_check_report(tmp_path):
    assert "not private" in command("run", STUCK, "--out", tmp_path).stdout
    checked = command("check", tmp_path)
    assert checked.exit_code == 0  # it refutes only claims that are known to be false
    assert "refuted" in checked.stdout
    assert command("report", tmp_path).exit_code == 0
    assert (tmp_path / "report.html").exists()
    for side, status in ("1", 1), ("1 / 0", 2):
        source = f"from fedbound import *\nc = claim('[/b]')(lambda m, s: at_most({side}, 0))"
        (tmp_path / "mine.py").write_text(source)
        checked = command("check", tmp_path, "--claims", tmp_path / "mine.py")
        assert (checked.exit_code, "[/b]" in checked.stdout) == (status, True)


def test_verify_and_replay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for workers in 1, 2:
        assert command("verify", "--only", "EQ24, eq16", "--workers", workers).exit_code == 0
    one, two = (tmp_path / "fedbound-out" / f"verify-{n}" for n in (1, 2))
    stored = json.loads((one / "verdicts.json").read_text())
    assert stored == json.loads((two / "verdicts.json").read_text())
    assert (stored["format"], [c["id"] for c in stored["claims"]]) == (1, ["eq16", "eq24"])
    assert {"id", "verdict", "expected", "lhs", "rhs", "instances"} < stored["claims"][0].keys()

    saved = one / stored["claims"][1]["counterexample"]
    replayed = command("replay", saved)
    assert (replayed.exit_code, "right side" in replayed.stdout) == (0, True)
    saved.write_text(saved.read_text().replace('"eq24"', '"eq24-repaired"'))
    assert command("replay", saved).exit_code == 1


def test_an_unexpected_verdict_exits_1(tmp_path):
    claims = ROOT / "examples" / "my_claim.py"
    result = command("verify", "--claims", claims, "--only", "descent", "--out", tmp_path)
    assert (result.exit_code, "Not as expected: descent" in result.stdout) == (1, True)


def test_help_and_privacy_do_not_import_torch():
    code = "import sys, fedbound._cli as c\nfor line in sys.argv[1:]:\n"
    code += "    c.app(line.split(), standalone_mode=False)\nsys.exit('torch' in sys.modules)"
    lines = ["--help", "privacy --clients 9 --cohort-size 9 --rounds 1 --target-epsilon 1"]
    done = subprocess.run([sys.executable, "-c", code, *lines], capture_output=True, check=False)
    assert (done.returncode, b"3.73" in done.stdout) == (0, True)
