"""Scoring many instances in one call of the real round. A score only guides, and proves nothing."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from fedbound.checks.experiments.experiment import Experiment
from fedbound.checks.experiments.observed import Observed
from fedbound.checks.experiments.paths import BalancedTree, RarePaths, SharedSample
from fedbound.checks.experiments.verifier import Verifier
from fedbound.checks.judging.enclosure import within_rounding
from fedbound.checks.judging.evidence import Array, Measurements, NotMeasured
from fedbound.checks.judging.judge import Reading, read
from fedbound.checks.judging.lazy import Lazy
from fedbound.checks.judging.sides import ClaimError, OutOfScope, evaluate
from fedbound.checks.judging.tally import tally
from fedbound.checks.judging.watched import watched
from fedbound.checks.search.columns import columns_of
from fedbound.checks.search.gaps import Gaps, gaps_of
from fedbound.checks.search.instances.batch import Batch
from fedbound.checks.search.instances.genes import Genes
from fedbound.checks.search.instances.plan import KNOBS, Plan
from fedbound.checks.search.routes import Route, route_of
from fedbound.sim.algorithm.draws import Draws
from fedbound.sim.algorithm.engines import train_batched
from fedbound.sim.algorithm.step import Simulator
from fedbound.sim.compute.devices import CPU, find_device
from fedbound.sim.errors import InputError
from fedbound.sim.measure.catalogue import OF_OPTIMUM
from fedbound.sim.measure.quantity import Detail
from fedbound.sim.problems.separable import Separable

_DEVICE = "FEDBOUND_SEARCH_DEVICE"
_GPU_COST = 0.025  # of a call, below which launching a GPU's kernels costs more than they save
# A call is repeated to measure more only if it then costs at most this, or this many times as much.
_RERUN_COST, _RERUN_FACTOR = 0.5, 4
_WHERE_TESTS = 3  # instances of a batch, since any `where` can be borderline on one


@dataclass
class Scored:
    """A batch, with what was measured on it and how near each instance came."""

    batch: Batch
    observed: Observed
    gaps: Gaps

    def reading(self, k: int) -> Reading | None:
        """Return instance k's reading, which unlike its gaps allows for rounding, if it has one."""
        claim, evidence = self.batch.claim, self.observed.evidence(k)
        try:
            return read(tally(claim, evidence, evaluate(claim, evidence), prove=False))
        except (OutOfScope, ClaimError):
            return None

    @np.errstate(all="ignore")
    def rounding_decides_cases(self) -> bool:
        """Return whether instances meet the claim's `where` in floats, but a few never surely do.

        So it is with an exact equality between states. Such instances could not refute the claim.
        """
        met = np.flatnonzero(np.isfinite(self.gaps.slack))
        tried = map(self.observed.evidence, met[:_WHERE_TESTS].tolist())
        found = (within_rounding(self.batch.claim, evidence) for evidence in tried)
        return len(met) > 0 and all(one and not one.where.lo.any() for one in found)

    def mentions(self) -> list[str]:
        """Return the names of the settings that the claim reads."""
        noted = watched(self.batch.settings[0])
        with suppress(Exception, SystemExit), np.errstate(all="ignore"):
            self.batch.claim.compare(Measurements(self.observed.evidence(0)), noted)
        return noted.reads

    @cached_property
    def _sizes(self) -> Array:
        """[size, instance, round]: the largest gradient, local change and message; η_l, η_g, L."""
        raw = self.observed.raw
        sizes = raw("max_grad_norm"), raw("update_norm"), raw("alpha") * raw("masked_norm")
        tops = [np.fmax.reduce(size, (1, 3, 4), initial=0) for size in sizes]
        steps = np.transpose([(s.eta_l, s.eta_g, s.L) for s in self.batch.settings])
        steps = np.nan_to_num(steps, posinf=1)  # some classes have no L
        return np.array(np.broadcast_arrays(*tops, *steps[..., None]))

    @cached_property
    def log_scales(self) -> Array:
        """[instance, round, feature]: a constant, and logarithms of sizes that cannot cancel."""
        sizes = self._sizes
        if self.gaps.excess.shape[1] != sizes.shape[2]:
            sizes = sizes.max(2, keepdims=True)
        return np.stack([*np.log(sizes + 1e-300), np.ones(sizes.shape[1:])], 2)

    @cached_property
    def pace(self) -> Array:
        """The length of each instance's path, as a share of the way that a run could usefully go.

        That way is ‖g‖/L, over which a gradient can change, or the distance to x* if that is more.
        Updates that cancel each other count as if they did not.
        """
        gradient, _, sent, _, server_lr, smoothness = self._sizes
        steps = self.observed.raw("step_norm").max((1, 3, 4))
        path = np.maximum(steps, server_lr * sent).sum(1)
        to_optimum = np.linalg.norm(self.batch.terms.start - self.batch.minimum.x, axis=1)
        with np.errstate(all="ignore"):
            to_turn = np.where(smoothness > 0, gradient / smoothness, 0)[:, 0]
            return np.nan_to_num(path / np.fmax(to_turn, to_optimum), nan=0)

    def reads_other_rounds(self) -> bool:
        """Return whether a round's sides change when the rounds are put in another order."""
        evidence = self.observed.evidence(0)
        rolled = replace(
            evidence,
            values=Lazy(evidence.values, lambda name: np.roll(evidence.values[name], 1, -3)),
            present=np.roll(evidence.present, 1, 1),
        )
        try:
            one, other = (evaluate(self.batch.claim, e, rounding=False) for e in (evidence, rolled))
        except (OutOfScope, NotMeasured, ClaimError):
            return False
        gaps = [sides.lhs - sum(sides.terms.values()) for sides in (one, other)]
        return not np.allclose(np.roll(gaps[0], 1, 1), gaps[1], 1e-9, 0, equal_nan=True)


def _asked_device() -> torch.device:
    """Return the device for large batches, which is a GPU only if the environment asks for one.

    A search runs in many processes at once, and each would hold a share of the card's memory.
    """
    if (name := os.environ.get(_DEVICE) or "cpu") not in ("cpu", "cuda"):
        raise InputError(f"{_DEVICE} is {name!r}; use 'cpu' or 'cuda'.")
    return find_device(name)


class BatchScorer:
    """Scores instances for one claim, and shares with its verifier what the claim needs measured.

    Attributes:
        rejection: Why the latest instance outside the claim's scope was outside it.
        error: The first that the claim's code raised on an ordinary instance.
    """

    def __init__(self, verifier: Verifier):
        self.verifier, self.claim = verifier, verifier.claim
        self.rejection = ""
        self.error: ClaimError | None = None
        self.reads_optimum = self.has_where = False
        self._routes: dict[tuple[Any, ...], Route] = {}
        self._device = _asked_device()

    def route(self, plan: Plan) -> Route:
        """Return how the plan's instances are run."""
        key = *map(plan.value, KNOBS), self.verifier.needs
        if key not in self._routes:
            self._routes[key] = route_of(self.claim, plan, self.verifier.needs)
        return self._routes[key]

    def score(self, plan: Plan, genes: Genes, seed: int) -> Scored | None:
        """Run and score those of the instances that are in scope. Returns None if none is.

        The first calls run again whenever the claim reads something that was not measured. A
        plan that this makes far too dear is dropped, as when it must now train every client.
        """
        most = max(_RERUN_COST, _RERUN_FACTOR * self.route(plan).cost(len(genes)))
        while True:
            if (route := self.route(plan)).cost(len(genes)) > most:
                return None
            batch = Batch(self.claim, plan, genes, mild=self.claim.expectation and not route.tree)
            if batch.rejected:
                self.rejection = batch.why_not(batch.rejected[0]) or self.rejection
            if not batch.settings:
                return None
            try:
                observed = self.observe(batch, route, seed)
                columns = columns_of(self.claim, observed, self.has_where)
            except OutOfScope as reason:
                self.rejection = str(reason)
                return None
            except NotMeasured as missing:
                try:
                    self.verifier.widen(missing)
                except OutOfScope as reason:
                    self.rejection = str(reason)
                    return None
                continue
            if self.verifier.learn(columns.reads, observed.evidence(0)):
                continue
            self.reads_optimum |= bool(columns.reads.intersection(OF_OPTIMUM))
            if columns.example is not None:
                self.has_where |= columns.example.where is not True
                self.verifier.has_trivial |= columns.example.trivial is not None
            gaps = gaps_of(self.claim, observed, columns)
            self._explain_failure(batch, observed, gaps, seed)
            return Scored(batch, observed, gaps)

    def observe(self, batch: Batch, route: Route, seed: int) -> Observed:
        """Run a batch along its route, and measure what the claim is known to need."""
        plan, needs = batch.plan, self.verifier.needs
        large = route.cost_each * len(batch.genes) > _GPU_COST
        device = self._device if large else CPU
        problem = Separable(batch.terms, torch.float64, device)
        problem.minimum = batch.minimum
        problem.states = {k: torch.as_tensor(v, device=device) for k, v in batch.states.items()}
        method = batch.method(route.paths, device)
        if self.claim.expectation and needs.grouping != "apart":  # the same law, in fewer numbers
            method = replace(method, noise_at="server")
        draws: Draws
        if route.tree:
            blocks = route.paths // int(route.tree.paths)
            draws = BalancedTree(problem, method, seed, blocks, route.tree.lottery)
        elif self.claim.expectation:
            draws = SharedSample(problem, method, seed, route.paths)
        else:
            draws = RarePaths(problem, method, seed)
        # Whether the gate opened is one of the regimes that the search reports.
        gated = Detail.STEPS if plan.blur and plan.gate == "outside" else Detail.BASIC
        run = Simulator(problem, method, draws, train_batched, clients_at_once=2**62)
        detail = needs.detail | gated
        return Observed(run, batch.settings, detail, self.claim.quantities, needs.grouping)

    def _explain_failure(self, batch: Batch, observed: Observed, gaps: Gaps, seed: int) -> None:
        """Find out why an instance gave no number. On an ordinary one, that can be an error."""
        failed = np.isnan(gaps.slack)
        if np.isfinite(gaps.slack).any() and not failed.any():
            return
        s = batch.settings[k := int(failed.argmax())]
        try:
            try:
                evaluate(self.claim, observed.evidence(k), rounding=False)
            except ClaimError as error:
                self.rejection = str(error)
                ordinary = s.N <= 64 and s.T * s.Q <= 32 and (s.eta_l * s.L <= 2 or np.inf == s.L)
                if ordinary and not self.error:  # the verifier can tell it from rounding
                    self.verifier.first_look(Experiment(batch.config(k, seed)))
        except OutOfScope as reason:
            self.rejection = str(reason)
        except NotMeasured as missing:
            self.rejection = f"{missing} does not exist here"
        except ClaimError as error:
            self.error = error
