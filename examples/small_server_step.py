"""Can Eqs. 25 to 27 fail with η_g ≤ 1? Their known counterexamples need a larger server step.

fedbound verify --claims examples/small_server_step.py --profile thorough --workers 2
"""

from dataclasses import replace

import fedbound
from fedbound import theory

SMALL_STEP = theory.StepLimit("η_g ≤ 1", "eta_g", lambda s: 1)

CLAIMS = [
    replace(
        printed,
        id=f"{printed.id}-small-step",
        assumes=(*printed.assumes, SMALL_STEP),
        expected="holds",
        finding=None,
    )
    for printed in map(fedbound.LEDGER.get, ["eq25", "eq25-tilde", "eq26-tilde", "eq27-tilde"])
]
