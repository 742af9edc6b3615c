"""A run's secret on disk, which only its owner may read."""

from pathlib import Path

from fedbound.sim.algorithm.secret import Secret
from fedbound.sim.errors import InputError
from fedbound.sim.files.atomic import write_whole

KEY_FILE = "noise.key"


def write_secret(folder: Path, secret: Secret) -> None:
    write_whole(folder / KEY_FILE, secret.key, mode=0o600)


def read_secret(folder: Path, fingerprint: str | None) -> Secret:
    """Under another key, a stored round would get a second noise, or another run's."""
    path = folder / KEY_FILE
    if not path.is_file() or (secret := Secret(path.read_bytes())).fingerprint != fingerprint:
        raise InputError(
            f"{path} is missing, or is not this run's. The run cannot go on without it: restore "
            "it, or run into a new folder."
        )
    return secret
