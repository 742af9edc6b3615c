"""The key's file on Windows, with a mock in place of the program that sets its rights."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from fedbound.sim.algorithm.secret import Secret
from fedbound.sim.files.atomic import write_whole
from fedbound.sim.store.key_file import KEY_FILE, write_secret


@pytest.fixture
def icacls(monkeypatch):
    program = SimpleNamespace(returncode=0, calls=[])

    def run(command, **_):
        program.calls.append((Path(command[0]).name, Path(command[1]).read_bytes(), command[2:]))
        return program

    monkeypatch.setattr("platform.system", lambda: "Windows")
    monkeypatch.setattr("subprocess.run", run)
    return program


def test_only_the_owner_has_rights_before_the_key_is_written(tmp_path, icacls):
    write_whole(tmp_path / "public", b"for all")
    write_secret(tmp_path, Secret(b"key"))
    assert icacls.calls == [("icacls.exe", b"", ["/inheritance:r", "/grant:r", "*S-1-3-4:F"])]
    assert (tmp_path / KEY_FILE).read_bytes() == b"key"


def test_no_key_is_written_where_the_rights_cannot_be_set(tmp_path, icacls):
    icacls.returncode = 1
    with pytest.raises(OSError, match="cannot keep other users"):
        write_secret(tmp_path, Secret(b"key"))
    assert list(tmp_path.iterdir()) == []
