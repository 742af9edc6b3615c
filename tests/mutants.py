"""Who checks the checker: plant one fault at a time, and show which claim catches it.

Run `tox -e mutants`, or `python tests/mutants.py [SEED]`. A fault is an edit to the source of one
function, applied in memory. It is caught when a claim that should hold is refuted.
"""

import inspect
import sys
import textwrap
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import joblib

import fedbound
from fedbound import theory
from fedbound.checks.falsify import falsify
from fedbound.checks.papers.diana import Diana
from fedbound.checks.papers.gdci import RandOne
from fedbound.checks.papers.proxskip import Client as ProxSkip
from fedbound.checks.privacy.audit import sampled
from fedbound.checks.search.loop import PROFILES
from fedbound.sim.algorithm import engines, mechanism
from fedbound.sim.algorithm.builtin.blur import Blur
from fedbound.sim.algorithm.builtin.error_compensation import ClientEstimate
from fedbound.sim.algorithm.builtin.kingma_ba import KingmaBa
from fedbound.sim.algorithm.builtin.lus import Lus
from fedbound.sim.algorithm.builtin.scaffold import ClientControl
from fedbound.sim.algorithm.clients import contribute
from fedbound.sim.algorithm.draws import Cohort, Draws, RandomDraws
from fedbound.sim.algorithm.mechanism import Sums
from fedbound.sim.algorithm.rules import ServerRule
from fedbound.sim.algorithm.user.guard import Guard
from fedbound.sim.compute import selection
from fedbound.theory import quadratic
from fedbound.theory.papers import (
    adam,
    cfedavg,
    clip21,
    clipped_gd,
    diana,
    ef21,
    field_guide,
    gdci,
    li_fedavg,
    local_gd,
    local_sgd,
    mem_sgd,
    normec,
    private_sgd,
    proxskip,
    scaffold,
    smoothed_clipping,
)
from fedbound.theory.papers.blur_lus import descent, update_error
from fedbound.theory.privacy.accounting import Mechanism


class Fault(NamedTuple):
    function: Callable
    old: str
    new: str
    try_first: str  # saves time only: if this claim misses the fault, its paper's others are tried


def scaled(function, term, factor, try_first):
    return Fault(function, f"{term}=", f"{term}={factor} * ", try_first)


def halved(function, try_first):
    return Fault(function, "return ", "return 0.5 * ", try_first)


BOUND = "bound(messages[name], release, now)"
REMEMBER = "for rule in method.client_rules:\n        rule.remember"
PER_TENSOR = f"""parts = messages[UPDATE].split([int(np.prod(s)) for s in now.shapes], -1)
    parts = [bound(part, method.releases[UPDATE], now).message for part in parts]
    sent[UPDATE] = sent[UPDATE]._replace(message=torch.cat(parts, -1))
    {REMEMBER}"""
CLIP_FIRST = f"""first = bound(raw, method.releases[UPDATE], now)
    masked = first.message * getattr(own, "_mask", 1)
    sent[UPDATE] = first._replace(message=masked, norm_before=sent[UPDATE].norm_before)
    {REMEMBER}"""
SCALE = "now.each(multiplier)"
LOTS = ".random((self.replicates, clients))"
STEP = quadratic._Step.__init__
GATE = "gate = local.beyond("
SHARES = "+= own.sum(1)"
OWN_NOISE = "self._standard(block)"

FAULTS = {
    "noise 10% low": Fault(Sums.__init__, SCALE, SCALE + " * 0.9", "eq14"),
    "server noise 10% low": Fault(Sums.release, "unit *", "unit * 0.9 *", "protocol-noise"),
    "noise twice": Fault(
        Sums.client_noise,
        SHARES,
        f"{SHARES} + {OWN_NOISE}[:, 0] * self._shares[block].norm(dim=1, keepdim=True)",
        "protocol-noise",
    ),
    "all clients share one noise": Fault(
        Sums.client_noise, OWN_NOISE, OWN_NOISE + "[:, :1]", "protocol-noise"
    ),
    "no noise for an empty cohort": Fault(
        mechanism.noise_shares, " + (first & (members == 0))", "", "protocol-noise"
    ),
    "noise left out of the step": Fault(Sums.release, "noises.get(name, 0)", "0", "protocol-step"),
    "per-tensor clip": Fault(contribute, REMEMBER, PER_TENSOR, "eq14"),
    "no clip": Fault(mechanism.bound, ".clamp(min=1)", ".clamp(1, 1)", "eq14"),
    "clip before mask": Fault(contribute, REMEMBER, CLIP_FIRST, "protocol-clip"),
    "biased sampler": Fault(
        RandomDraws._by_lot, LOTS, LOTS + " ** (1 + np.arange(clients) % 2 / 2)", "eq19"
    ),
    "Poisson rate 10% high": Fault(
        RandomDraws._by_lot, "< size /", "< 1.1 * size /", "protocol-cohort"
    ),
    "realised divisor": Fault(
        Sums.release,
        "self._now.cohort_size",
        "self._present.sum(1, keepdim=True).clamp(min=1)",
        "eq19",
    ),
    "server step size ignored": Fault(ServerRule.apply, "now.server_lr * ", "", "protocol-step"),
    "the pull's sign": Fault(Blur.pull, "(1 - now.each", "(1 + now.each", "eq15"),
    "gate stuck open": Fault(Blur.pull, GATE, "gate = True | local.beyond(", "protocol-gate"),
    "gate stuck shut": Fault(Blur.pull, GATE, "gate = False & local.beyond(", "protocol-gate"),
    "Q − 1 steps": Fault(
        engines.descend,
        "range(method.local_steps)",
        "range(max(1, method.local_steps - 1))",
        "protocol-steps",
    ),
    "mask keeps all ties": Fault(
        selection.top_mask, "above | (mask & ", "above | (mask | ", "protocol-mask"
    ),
    "mask keeps the smallest": Fault(Lus.message, "score.abs()", "-score.abs()", "theorem2-bias"),
    "Eq. 14: noise 2% high": scaled(theory.eq14, "noise", 1.02, "eq14"),
    "Eq. 14: clipping dropped": scaled(theory.eq14, "clipping", 0, "eq14"),
    "Eq. 15: anchor dropped": scaled(theory.eq15, "anchor", 0, "eq15"),
    "Eq. 16 repaired: gates ignored": Fault(
        theory.lemma2_repaired, " * gate for", " for", "eq16-repaired"
    ),
    "Eq. 17: last term dropped": Fault(theory.eq17, "range(s.Q)", "range(s.Q - 1)", "eq17"),
    "Eq. 18: second order halved": scaled(theory.eq18, "second_order", 0.5, "eq18"),
    "Eq. 18: noise halved": halved(descent.noise_cost, "eq18"),
    "Eq. 19: first term dropped": scaled(theory.eq19, "uneven_clipping", 0, "eq19"),
    "Eq. 21 repaired: covariance halved": scaled(
        theory.eq21_repaired, "covariance", 0.5, "eq21-repaired"
    ),
    "Eq. 24 repaired: halved": halved(theory.eq24_repaired, "eq24-repaired"),
    **{
        f"one round: {term} halved": scaled(theory.round_repaired, term, 0.5, "theorem2-round")
        for term in ("bias", "sampling", "privacy_noise")
    },
    "theorem: optimisation halved": scaled(
        theory.theorem2_repaired, "optimisation", 0.5, "theorem2-repaired"
    ),
    **{
        f"theorem: {term} dropped": scaled(theory.theorem2_repaired, term, 0, "theorem2-repaired")
        for term in ("bias", "sampling", "privacy_noise")
    },
    **{
        f"sharper theorem: {term} halved": scaled(
            theory.theorem2_sharp, term, 0.5, "theorem2-sharp"
        )
        for term in ("optimisation", "bias", "sampling", "cross")
    },
    **{
        f"bias bound: {term} halved": scaled(theory.bias_bound, term, 0.5, "theorem2-bias")
        for term in ("clip_and_mask", "blur", "drift")
    },
    "Eq. 20: a tenth": Fault(theory.eq20, "return ", "return 0.1 * ", "eq20"),
    "Eq. 22: BLUR's term dropped": scaled(theory.eq22, "blur", 0, "eq22"),
    "Eq. 23: gradient term dropped": scaled(theory.eq23, "gradient", 0, "eq23"),
    "Eq. 26: descent a hundredfold": scaled(theory.eq26, "descent", 100, "eq26"),
    "Eq. 27: optimisation reversed": scaled(theory.eq27, "optimisation", -100, "eq27"),
    "a priori theorem: bias dropped": scaled(
        theory.theorem2_apriori, "bias_sq", 0, "theorem2-apriori"
    ),
    "prediction: no finite-population correction": Fault(
        STEP, "(pool - s.P) / (s.P * others)", "1 / s.P", "quadratic-fixed-size"
    ),
    "prediction: N for N − 1": Fault(STEP, "max(pool - 1, 1)", "pool", "quadratic-fixed-size"),
    "prediction: Poisson treated as fixed-size": Fault(
        STEP, 's.sampling == "fixed"', "True", "quadratic-poisson"
    ),
    "prediction: privacy noise 2% high": Fault(
        STEP, "s.sigma * s.S", "1.02 * s.sigma * s.S", "quadratic-fixed-size"
    ),
    "prediction: gradient noise 5% low": Fault(
        STEP, "v**2", "(0.95 * v) ** 2", "quadratic-poisson"
    ),
    "prediction: drift dropped": Fault(
        STEP, "f.a * self.pull - self.rate * f.b", "0", "quadratic-poisson"
    ),
    "prediction: cohorts do not amplify variance": Fault(
        quadratic.predict_variant, " + step.square * sampling[0]", "", "quadratic-poisson"
    ),
    "the same noise in every round": Fault(Draws._normal, "(t, purpose", "(0, purpose", "theorem1"),
    "accountant: rate 20% low": Fault(
        Mechanism._on_grid,
        "poisson_round(self._sigma, ",
        "poisson_round(self._sigma, 0.8 * ",
        "theorem1",
    ),
    "accountant: sensitivity S for fixed cohorts": Fault(
        Mechanism._on_grid,
        "fixed_size_round(",
        "fixed_size_round(2 * ",
        "theorem1-fixed-size-repaired",
    ),
    "variance bound: halved": halved(theory.variance_bound, "theorem2-variance"),
    "update length: halved": halved(update_error.update_length, "protocol-length"),
    "distortion: mask term dropped": scaled(
        update_error.distortion, "mask", 0, "protocol-distortion"
    ),
    # For each other paper, one in its algorithm and one in a constant.
    "Adam: v not debiased": Fault(KingmaBa.direction, " / (1 - beta2**t)", "", "adam-repaired"),
    "Adam: diameter 10% low": scaled(adam.repaired, "diameter", 0.9, "adam-repaired"),
    "CFedAvg: server step size ignored": Fault(
        ServerRule.apply, "now.server_lr * ", "", "cfedavg-rate"
    ),
    "CFedAvg: noise 10% low": scaled(cfedavg.eq12, "noise", 0.9, "cfedavg-eq12-repaired"),
    "Field Guide: half a server step": Fault(
        ServerRule.apply, "now.server_lr * ", "0.5 * ", "field-guide-lemma1"
    ),
    "Field Guide: progress 10% low": scaled(
        field_guide.lemma1, "progress", 0.9, "field-guide-lemma1"
    ),
    "Li: a client drawn twice counts once": Fault(
        Cohort.weights, "return self.draws", "return None", "li-fedavg-lemma4-one"
    ),
    "Li: variance halved": halved(li_fedavg.lemma2, "li-fedavg-lemma2"),
    "local GD: stale gradients": Fault(
        engines.descend, "gradient(u, q)", "gradient(0 * u, q)", "local-gd-lemma3"
    ),
    "local GD: descent 10% high": scaled(local_gd.lemma1, "descent", 1.1, "local-gd-lemma1"),
    "local SGD: one minibatch for all steps": Fault(
        engines.descend, "gradient(u, q)", "gradient(u, 0)", "local-sgd-lemma1"
    ),
    "local SGD: spread halved": halved(local_sgd.lemma1, "local-sgd-lemma1"),
    "NormEC: estimates move the wrong way": Fault(
        ClientEstimate.remember, "estimate + now", "estimate - now", "normec-error"
    ),
    "NormEC: curvature 10% low": scaled(normec.descent, "curvature", 0.9, "normec-descent"),
    "SCAFFOLD: the controls' sign": Fault(
        ClientControl.direction, "g - own.control +", "g + own.control -", "scaffold-lemma10"
    ),
    "SCAFFOLD: noise halved": scaled(
        scaffold.recursion, "noise", 0.5, "scaffold-recursion-repaired"
    ),
    "Clip21: estimates move the wrong way": Fault(
        ClientEstimate.remember, "estimate + now", "estimate - now", "clip21-lemma4"
    ),
    "Clip21: a quarter of the residual": scaled(clip21.lemma3, "residual", 0.25, "clip21-lemma3"),
    "clipped GD: the step's sign": Fault(ServerRule.apply, "x + ", "x - ", "clipped-gd-theorem2"),
    "clipped GD: gap 10% low": scaled(clipped_gd.lemma2, "gap", 0.9, "clipped-gd-lemma2"),
    "DIANA: the memory's sign": Fault(
        Diana.direction, "own.h = own.h +", "own.h = own.h -", "diana-recursion"
    ),
    "DIANA: noise halved": scaled(diana.recursion, "noise", 0.5, "diana-recursion"),
    "EF21: estimates move the wrong way": Fault(
        ClientEstimate.remember, "estimate + now", "estimate - now", "ef21-theorem1"
    ),
    "EF21: change 10% low": scaled(ef21.eq1, "change", 0.9, "ef21-eq1"),
    "GDCI: a biased compressor": Fault(RandOne.direction, "now.x.numel() * ", "", "gdci-lemma4"),
    "GDCI: optimum 10% low": scaled(gdci.lemma1, "optimum", 0.9, "gdci-lemma1"),
    "Mem-SGD: server step size doubled": Fault(
        ServerRule.apply, "now.server_lr * ", "2 * ", "mem-sgd-lemma3.1"
    ),
    "Mem-SGD: gradient 10% low": scaled(mem_sgd.lemma3_1, "gradient", 0.9, "mem-sgd-lemma3.1"),
    "private SGD: noise doubled": Fault(Sums.__init__, SCALE, SCALE + " * 2", "private-sgd-step"),
    "private SGD: bias halved": scaled(private_sgd.clipping_bias, "bias", 0.5, "private-sgd-bias"),
    "ProxSkip: the controls' sign": Fault(
        ProxSkip.direction, "g - own.h -", "g + own.h -", "proxskip-lemma3.4"
    ),
    "ProxSkip: noise 10% low": scaled(proxskip.lemma_c2, "noise", 0.9, "proxskip-lemmaC.2"),
    "smoothed clipping: ten server steps": Fault(
        ServerRule.apply, "now.server_lr * ", "10 * now.server_lr * ", "smoothed-clipping-step"
    ),
    "smoothed clipping: descent tripled": scaled(
        smoothed_clipping.step, "descent", 3, "smoothed-clipping-step"
    ),
}


@contextmanager
def planted(*faults):
    with ExitStack() as edits:
        edits.enter_context(mock.patch.object(Guard, "require_unchanged"))  # we edit some rules
        for fault in faults:
            edits.enter_context(_edited(fault))
        yield


@contextmanager
def _edited(fault):
    function = inspect.unwrap(fault.function)
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(fault.old) == 1, f"{fault.old!r} is not once in {function.__qualname__}"
    edited = {}
    exec(source.replace(fault.old, fault.new), function.__globals__, edited)
    original, function.__code__ = (
        function.__code__,
        inspect.unwrap(edited[function.__name__]).__code__,
    )
    sampled._claimed.cache_clear()
    try:
        yield
    finally:
        function.__code__ = original
        sampled._claimed.cache_clear()


def catcher(name, seed=0):
    """The result of the paper's first claim that should hold and is refuted, or None."""
    fault = FAULTS[name]
    paper = fedbound.ledger(fedbound.ledger("all")[fault.try_first].paper)
    true_claims = [claim for claim in paper.values() if claim.expected != "refuted"]
    with planted(fault):
        for claim in sorted(true_claims, key=lambda claim: claim.id != fault.try_first):
            result = falsify(claim, seed, PROFILES["quick"])
            if result.verdict == "refuted":
                return result
    return None


def main(seed):
    jobs = (joblib.delayed(catcher)(name, seed) for name in FAULTS)
    survivors = 0
    for name, result in zip(FAULTS, joblib.Parallel(-1, return_as="generator")(jobs), strict=True):
        survivors += result is None
        outcome = f"{result.id}, after {result.instances} instances" if result else "SURVIVED"
        print(f"{name:38} {outcome}", flush=True)
    print(f"{len(FAULTS) - survivors} of {len(FAULTS)} faults caught")
    return 1 if survivors else 0


if __name__ == "__main__":
    import mutants  # by name, so that the workers edit their own functions and not copies

    sys.exit(mutants.main(int(sys.argv[1]) if sys.argv[1:] else 0))
