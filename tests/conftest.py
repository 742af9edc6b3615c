from contextlib import nullcontext

import pytest
import torch
from hypothesis import HealthCheck, settings
from stand_in import Card

import fedbound

from builders import DIGITS

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the tensors are small, and two threads crawl on a busy machine


@pytest.fixture(scope="session")
def digits_run(tmp_path_factory):
    """The documented config's run folder. Tests that change it work on a copy."""
    return fedbound.run(DIGITS, tmp_path_factory.mktemp("runs") / "digits")


@pytest.fixture
def gpu():
    """Within the test "cuda" is a real card if there is one, and else the stand-in."""
    with nullcontext() if torch.cuda.is_available() else Card():
        yield


def pytest_collection_modifyitems(items):
    """A test that is marked `gpu` gets that fixture."""
    for item in items:
        if item.get_closest_marker("gpu"):
            item.fixturenames.insert(0, "gpu")


@pytest.fixture
def in_process_sweeps(monkeypatch):
    """A worker process takes seconds to start. test_workers.py has real ones."""

    def run(jobs):
        for k, job in reversed(list(enumerate(jobs))):
            try:
                yield k, job()
            except fedbound.InputError as error:
                yield k, error

    monkeypatch.setattr("fedbound._sweep_job.local_workers", lambda *_: nullcontext(run))
