"""Any algorithm as a source of outputs: two rounds, of which a planted client joins the first.

A client with a zero update may still send something, so here its neighbour is its absence. The
second round shows what the first left in any state.
"""

import numpy as np

from fedbound.checks.accounted import NoArgument, account
from fedbound.checks.privacy.audit import probes
from fedbound.checks.privacy.audit.attack import Sampler
from fedbound.checks.privacy.audit.family import Family, Target
from fedbound.checks.privacy.audit.probes import Probe
from fedbound.checks.privacy.audit.simulated import sending_anything, simulated_sampler
from fedbound.checks.privacy.audit.support import SupportAttack
from fedbound.sim.config.assemble import method_of, own_algorithm
from fedbound.sim.config.options import Options
from fedbound.sim.config.protocol import Protocol
from fedbound.sim.errors import InputError

_TRIALS, _TRIALS_IN_A_LOOP = 200_000, 5000


class Audited:
    """`noise_multiplier` is the accountant's, from the algorithm's releases."""

    def __init__(self, options: Options, claim: Protocol, seed: int):
        self._claim, self._streams = claim, np.random.SeedSequence(seed)
        self._options = options.options()
        if options.count_noise is None:  # P/20 is for cohorts far larger than an audit's
            self._options["count_noise"] = claim.sigma
        try:
            method = method_of(claim.model_copy(update=self._options))
            self.noise_multiplier = account(method, 1).noise_multiplier
        except NoArgument as reason:
            raise InputError(f"there is no claim to test, since {reason}.") from None
        of_user = own_algorithm(options)
        self.usual_trials = _TRIALS_IN_A_LOOP if of_user and of_user.looped else _TRIALS
        self.targets = [Target(self._sampler, f"simulator: {method.name}")]
        self.families = [
            Family("one entry", probes.one_entry, self.targets, 1 / 10, SupportAttack),
            Family("non-finite", probes.non_finite, self.targets, 1 / 100),
        ]

    def _sampler(self, probe: Probe) -> Sampler:
        others = probe.planted == 0
        joins = probe.updates[~others].any()
        rules = self._options | {
            "rounds": 2,
            "cohort_size": len(others),
            "noise_multiplier": self._claim.sigma,
            "projection": None,  # it would only hide the release from the attack
            "projection_shape": "box",
        }
        config = sending_anything(probe.updates, probe.sizes, self._claim.clip_norm, rules)
        with np.errstate(over="ignore"):  # to infinity, in float32
            members = np.stack([others | joins, others])
            return simulated_sampler(config, self._streams.spawn(1)[0], members=members)
