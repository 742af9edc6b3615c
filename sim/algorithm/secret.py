"""The key behind a private run's noise and cohorts. Whoever has it can subtract the noise."""

import hashlib
import secrets
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from randomgen import AESCounter

from fedbound.sim.errors import InputError
from fedbound.sim.files.atomic import write_whole

KEY_FILE = "noise.key"


@dataclass(frozen=True)
class Secret:
    """By default, 128 new bits from the operating system."""

    key: bytes = field(default_factory=lambda: secrets.token_bytes(16), repr=False)

    def generator(self, round_: int, purpose: int) -> np.random.Generator:
        """AES-128 in counter mode, with 2⁶⁴ blocks set aside for each round and purpose."""
        key, first = int.from_bytes(self.key, "little"), purpose << 96 | round_ << 64
        return np.random.Generator(AESCounter(key=key, counter=first))

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.key).hexdigest()[:16]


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
