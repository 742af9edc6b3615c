"""The key behind a private run's noise and cohorts. Whoever has it can subtract the noise."""

import hashlib
import secrets
from dataclasses import dataclass, field

import numpy as np
from randomgen import AESCounter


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
