"""The key behind a private run's noise and cohorts. Whoever has it can subtract the noise."""

import hashlib
import hmac
import secrets
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from randomgen import AESCounter

if TYPE_CHECKING:  # `fedbound privacy` must not wait for torch
    from torch import Tensor


@dataclass(frozen=True)
class Secret:
    """By default, 128 new bits from the operating system."""

    key: bytes = field(default_factory=lambda: secrets.token_bytes(16), repr=False)

    def generator(self, round_: int, purpose: int) -> np.random.Generator:
        """AES-128 in counter mode, with 2⁶⁴ blocks set aside for each round and purpose."""
        key, first = int.from_bytes(self.key, "little"), purpose << 96 | round_ << 64
        return np.random.Generator(AESCounter(key=key, counter=first))

    def tied_to(self, *values: "Tensor") -> "Secret":
        """Return a key that is the same for the same values, and unrelated for any others.

        Two copies of an unfinished run share a key. If their sums came to differ and still got the
        same noise, subtracting one model from the other would leave no noise at all.
        """
        digest = hmac.new(self.key, digestmod="sha256")
        for value in values:
            digest.update(f"{value.dtype}{tuple(value.shape)}".encode())
            digest.update(np.ascontiguousarray(value.numpy(force=True)).data)
        return Secret(digest.digest()[:16])

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.key).hexdigest()[:16]
