"""What long commands show while they work, and what they spare themselves at the start and end."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fedbound
from fedbound import _progress
from fedbound.checks.search.loop import PROFILES, Budget
from fedbound.sim.compute.devices import threads
from fedbound.sim.compute.progress import followed, in_parts, part, reached

from builders import separable


def test_parts_share_what_is_left_and_progress_never_falls():
    with followed((told := []).append):
        with part(0.2):
            reached(0.5)
            reached(0.25)
        for _, its_part in in_parts("ab"):
            with its_part, part(0.5):
                reached(7)
    assert told == pytest.approx([0.1, 0.2, 0.4, 0.6, 0.8, 1])
    reached(1)  # with nobody following
    assert len(told) == 6


def test_the_time_left_is_at_the_pace_of_this_commands_own_steps(monkeypatch):
    def steps():
        for _ in range(10):
            now[0] += 6
            yield
        now[0] += 3
        reached(0.5)
        lines.append(shown.line())

    now, lines = [0], []
    monkeypatch.setattr(_progress, "monotonic", lambda: now[0])
    with _progress.bar("Counting", 130, shown=False, done=100) as shown:
        lines.append(shown.line())
        assert len([*shown.counted(steps())]) == 10
    assert lines == [
        "Counting: 100 of 130 after 0:00:00",
        "Counting: 110 of 130 after 0:01:03, about 0:01:57 left",
    ]


def test_a_quick_task_leaves_nothing_in_redirected_output(capsys):
    with _progress.task("Checking", shown=True):
        reached(0.5)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("command", ["audit", "search", "check"])
def test_long_work_reports_small_steps(command, tmp_path):
    from fedbound.checks.falsify import falsify

    work = {
        "audit": lambda: fedbound.audit(clip_norm=1, noise_multiplier=4, rounds=3, trials=1000),
        "search": lambda: falsify(fedbound.LEDGER["eq17"], 0, Budget(PROFILES["quick"].work / 8)),
        "check": lambda: fedbound.check(fedbound.run(separable(), tmp_path / "run")),
    }
    with followed((told := [0]).append):
        work[command]()
    assert told[-1] > 0.7
    assert np.diff(told).max() < 0.5


def test_an_audit_on_two_cores_finds_what_it_does_on_one():
    from fedbound.checks.privacy.audit.release import audit_release
    from fedbound.checks.privacy.audit.simulated import simulator_targets

    def on(cores):
        with threads(cores):
            return audit_release(simulator_targets(1, 1, 0), 1, 1e-5, 12_000)

    assert on(2) == on(1)


def test_a_file_that_a_users_code_leaves_open_is_written(tmp_path):
    code = f"log = open({str(tmp_path / 'log')!r}, 'w')\nlog.write('seen')\n"
    (tmp_path / "claims.py").write_text(code + "def keeps_it(): pass\nimport sys\nsys.f = keeps_it")
    line = [sys.executable, "-m", "fedbound", "prove", "--claims", tmp_path / "claims.py"]
    subprocess.run(line, capture_output=True, check=False)
    assert (tmp_path / "log").read_text() == "seen"


@pytest.mark.filterwarnings("ignore")
def test_reading_and_surveying_a_table_report_small_steps(monkeypatch):
    told, loans = [0], Path(__file__).parents[1] / "examples" / "loans.csv"
    monkeypatch.setattr(_progress._Bar, "reach", lambda _, share: told.append(share))
    roles = {"client_column": "customer", "label_column": "repaid"}
    fedbound.train(loans, target_epsilon=4, rounds=2, progress=False, **roles)
    assert max(told) > 0.8
    assert np.diff(told).max() < 0.3
