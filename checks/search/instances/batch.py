"""The instances of one plan: their functions, their settings, and one method that runs them all."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from fedbound.checks.judging.claim import Claim, ClaimError
from fedbound.checks.judging.given import CEILINGS, NO_CLIP, meets
from fedbound.checks.search.instances.functions import functions, objective_of
from fedbound.checks.search.instances.genes import PLACES, Genes
from fedbound.checks.search.instances.plans import Plan
from fedbound.sim.algorithm.method import Method
from fedbound.sim.algorithm.rules import UPDATE
from fedbound.sim.compute.selection import kept_entries
from fedbound.sim.config.assemble import method_of
from fedbound.sim.config.objective import unevenness
from fedbound.sim.config.protocol import Protocol
from fedbound.sim.config.run import Config
from fedbound.sim.errors import InputError
from fedbound.sim.problems.constants import constants_of
from fedbound.sim.problems.minimum import minimum_of
from fedbound.sim.problems.terms import Terms
from fedbound.theory.assumptions import StepLimit
from fedbound.theory.setting import Setting

_REALS = {"local_lr": "eta_l", "server_lr": "eta_g", "clip_norm": "S", "blur": "lam"}
_DEFAULTS = asdict(Setting(N=1, d=1, T=1, P=1, Q=1, eta_l=1, S=1))


def protocol_of(claim: Claim, plan: Plan) -> Protocol:
    """With 1 for each real number."""
    return Protocol.model_construct(
        rounds=plan["T"],
        cohort_size=plan["P"],
        sampling=plan["sampling"],
        local_steps=plan["Q"],
        local_lr=1.0,
        clip_norm=1.0,
        noise_multiplier=float(plan["noise"]),
        noise_at=plan["noise_at"],
        blur=float(plan["blur"]),
        blur_gate=plan["gate"],
        sparsity=plan["sparsity"],
        sparsity_score=plan["score"],
        **claim.algorithm.at(plan).options.options(),
    )


class Batch:
    """Step sizes meet a claim's limits by construction. `unmet` has what else each one fails."""

    def __init__(
        self, claim: Claim, plan: Plan, genes: Genes, mild: bool = False, forms: Sequence[Plan] = ()
    ):
        """`forms` has each instance's own form of the plan, if they differ."""
        self.claim, self.plan, self.genes = claim, plan, genes
        self.forms = forms or [plan] * len(genes)
        self.protocol, subject = protocol_of(claim, plan), claim.algorithm.at(plan)
        self._name, self._peaks = (
            subject.name,
            {"eta_l": subject.peak("local_lr"), "eta_g": subject.peak("server_lr")},
        )
        self.terms: Terms = functions(self.forms, genes, mild)
        self.minimum = minimum_of(self.terms)
        self.constants = constants_of(self.terms, self.minimum)
        self.gradients = self.terms.outward(
            self.terms.slopes(self.terms.inward(self.terms.start[:, None]))
        )
        self.settings = self._settings()
        self.unmet = [self._unmet(s) for s in self.settings]

    def _settings(self) -> list[Setting]:
        plan, pins = self.plan, self.plan["pins"]
        sizes = self.terms.tensor_sizes
        shared = _DEFAULTS | {name: plan[name] for name in _DEFAULTS if name in plan}
        shared["kappa"] = min(kept_entries(n, plan["sparsity"]) / n for n in sizes)
        shared |= {"algorithm": self._name, "options": self.protocol.numbers()}
        if self.terms.shares is not None:
            shared["unevenness"] = unevenness(self.terms.copies, self.terms.shares)
        first = np.linalg.norm(self.gradients, axis=2).max(1) + self.constants["sigma_l"]
        steepest = np.where(np.isfinite(self.constants["G"]), self.constants["G"], first)
        names = "local", "server", "clip", "sigma", "blur"
        factors = (2 ** self.genes[:, [PLACES[name] for name in names]]).tolist()
        classes = [name for name in (*CEILINGS, "mu") if name in self.claim.given]
        settings = []
        columns = zip(*(values.tolist() for values in self.constants.values()), strict=True)
        rows = zip(self.forms, columns, steepest.tolist(), factors, strict=True)
        for form, constants, gradient, own in rows:
            s = object.__new__(Setting)  # filled in place, which is several times faster
            vars(s).update(shared, **dict(zip(self.constants, constants, strict=True)))
            vars(s).update({name: pins[name] for name in classes if meets(name, pins[name], s)})
            self._steps(s, form, gradient or s.L or 1, *own)
            settings.append(s)
        return settings

    def _steps(self, s: Setting, plan: Plan, gradient: float, *factors: float) -> None:
        local, server, clip, sigma, blur = factors
        pins, own = plan["pins"], vars(s)
        peak = max(self._peaks["eta_l"], 1)
        own["sigma"] = pins.get("sigma", sigma * plan["noise"])
        unit = 1 / ((s.L or 1) * (s.Q if plan["per_step"] else 1))
        limit = min(self._limit("eta_l", s), 1 / (peak * (pins.get("lam") or 1e-30)))
        eta_l = min(limit, local * (min(unit, 2 * limit) if plan["per_step"] else unit))
        if limit < 1e29 and not plan["per_step"]:  # near the limit, wherever that is
            eta_l = min(limit, local * _power_below(limit))
        own["eta_l"] = pins.get("eta_l", min(max(eta_l, 1e-25), 1e25))
        if plan["clipped"]:
            own["S"] = pins.get("S", min(max(clip * s.tau * gradient, 1e-25), 1e25))
        else:
            own["S"] = pins.get("S", NO_CLIP)
        own["lam"] = pins.get("lam", blur * plan["blur"] / (s.eta_l * peak))
        if s.lam * s.eta_l * peak > 1:
            own["lam"] = math.nextafter(s.lam, 0)
        eta_g = min(max(server / (s.tau * (s.L or 1)), 1e-25), 1e25) if plan["server"] else 1.0
        own["eta_g"] = pins.get("eta_g", min(eta_g, self._limit("eta_g", s)))

    def _limit(self, symbol: str, s: Setting) -> float:
        """A limit of 0 comes from a constant that this problem lacks, and is rejected later."""
        try:
            limits = [float(a.limit(s)) for a in self._limits if a.symbol == symbol]
        except (Exception, SystemExit):  # `_unmet` will say so
            return math.inf
        least = min([math.inf, *(limit for limit in limits if limit > 1e-25)])
        peak = self._peaks[symbol]
        return least if peak == 1 else least / peak * (1 - 1e-15)

    @cached_property
    def _limits(self) -> list[StepLimit]:
        return [a for a in self.claim.assumes if isinstance(a, StepLimit)]

    def _unmet(self, s: Setting) -> str | None:
        try:
            too_strong = s.lam * s.eta_l * max(self._peaks["eta_l"], 1) > 1
            return "needs λη_l ≤ 1" if too_strong else self.claim.unmet(s)
        except ClaimError as error:  # perhaps only at this setting
            return str(error)

    def only(self, kept: list[int]) -> "Batch":
        """Those instances alone."""
        if len(kept) == len(self.genes):
            return self
        part = object.__new__(Batch)
        arrays = {k: v[kept] for k, v in vars(self.terms).items() if np.ndim(v) > 1}
        vars(part).update(
            vars(self),
            genes=self.genes[kept],
            forms=[self.forms[k] for k in kept],
            terms=replace(self.terms, **arrays),
            minimum=type(self.minimum)(*(values[kept] for values in self.minimum)),
            gradients=self.gradients[kept],
            settings=[self.settings[k] for k in kept],
            unmet=[self.unmet[k] for k in kept],
        )
        return part

    def method(self, each: int, device: torch.device) -> Method:
        """For `each` replicates of every instance. Raises InputError if the algorithm has none."""

        def spread(values: list[Any]) -> Any:
            if min(values) == max(values):
                return values[0]
            return torch.tensor(values, dtype=torch.float64, device=device).repeat_interleave(each)

        reals = {k: [min(getattr(s, v), NO_CLIP) for s in self.settings] for k, v in _REALS.items()}
        sigmas = [s.sigma for s in self.settings]
        base = method_of(self.protocol.model_copy(update={"noise_multiplier": min(sigmas)}))
        if len(base.releases) == 1:
            releases = {UPDATE: replace(base.releases[UPDATE], noise_multiplier=spread(sigmas))}
        else:
            by_sigma = {sigma: self._releases(sigma) for sigma in set(sigmas)}
            releases = {
                name: replace(r, noise_multiplier=spread([by_sigma[v][name] for v in sigmas]))
                for name, r in base.releases.items()
            }
        blur = replace(base.blur, lam=spread(reals.pop("blur")))
        values = {key: spread(own) for key, own in reals.items()}
        return replace(base, releases=releases, blur=blur, **values)

    def _releases(self, sigma: float) -> dict[str, Any]:
        releases = method_of(self.protocol.model_copy(update={"noise_multiplier": sigma})).releases
        return {name: release.noise_multiplier for name, release in releases.items()}

    def runnable(self) -> list[int]:
        """The instances in scope, without those whose σ leaves nothing for one of the messages."""
        kept = [k for k, unmet in enumerate(self.unmet) if unmet is None]
        kept.sort(key=lambda k: self.settings[k].sigma)
        while kept and self.plan["noise"] and self.claim.algorithm.name:
            try:
                self._releases(self.settings[kept[-1]].sigma)
                break
            except InputError as error:
                self.unmet[kept.pop()] = str(error)
        return sorted(kept)

    def config(self, k: int, seed: int) -> Config:
        s = self.settings[k]
        reals = {key: min(getattr(s, name), NO_CLIP) for key, name in _REALS.items()}
        protocol = self.protocol.model_copy(update=reals | {"noise_multiplier": s.sigma})
        objective = objective_of(self.terms, k)
        return Config.model_construct(
            seed=seed, objective=objective, protocol=protocol, dtype="float64", device="cpu"
        )


def _power_below(value: float) -> float:
    return math.ldexp(1, math.frexp(value)[1] - 1)
