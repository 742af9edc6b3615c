"""One path of the verifier's run, played again through the real round with everything kept."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedbound.analysis.worked.case import Case
from fedbound.analysis.worked.functions import Functions
from fedbound.analysis.worked.numbers import GAP, plural, vector
from fedbound.analysis.worked.stages import Chain, Stages
from fedbound.checks.judging.evidence import Array
from fedbound.sim.algorithm.draws import Cohort
from fedbound.sim.algorithm.enumeration import ones_in
from fedbound.sim.algorithm.rules import UPDATE, ClientRule, Now, Own, ServerRule, Tensors
from fedbound.sim.algorithm.step import Part, Round, Watcher

_MOST_NAMED, _MOST_LISTED = 4, 8
_WHOSE = {"shared": "shared", "server": "server's"}
_NOTED = "_noted "  # marks what a probe leaves beside a client's state for the rest of the round


class Group(NamedTuple):
    """Clients of one kind that do exactly the same in a round."""

    slots: list[int]
    kind: int
    name: str
    member: bool
    values: dict[str, Array]


class _LocalProbe(ClientRule):
    """Placed after a rule, it notes that rule's direction in each local step."""

    def __init__(self, name: str):
        self._name = name

    def direction(self, g: Tensor, u: Tensor, own: Own, now: Now) -> Tensor:
        vars(own)[f"{_NOTED}{self._name} {now.step}"] = g.expand_as(u).clone()
        return g


class _MessageProbe(ClientRule):
    """Placed after a rule, it notes the update that this rule passes on."""

    def __init__(self, name: str):
        self._name = name

    def message(self, u: Tensor, own: Own, now: Now) -> Tensor:
        vars(own)[_NOTED + self._name] = u.clone()
        return u


class _ServerProbe(ServerRule):
    """Placed after a rule, it notes the direction that this rule passes on."""

    def __init__(self, name: str, notes: Tensors):
        self._name, self._notes = name, notes

    def direction(self, a: Tensor, own: Own, now: Now) -> Tensor:
        self._notes[self._name] = a.clone()
        return a


class _Recorder(Watcher, ServerRule):
    """Keeps all that one replicate's clients and server compute in a round, and changes nothing.

    `method` is the method to run for that: the original, with a probe after each of its stages.
    """

    keep_path = True

    def __init__(self, replicate: int, stages: Stages):
        self._replicate, self._last_word = replicate, stages.method.last_word
        self.parts: list[dict[str, Array]] = []
        self.server: Tensors = {}
        clients = _probed(stages.method.client_rules, stages.local, _LocalProbe)
        clients = _probed(clients, stages.message, _MessageProbe)
        server_probe = partial(_ServerProbe, notes=self.server)
        server = _probed(stages.method.server_rules, stages.server, server_probe)
        self.method = replace(stages.method, client_rules=clients, server_rules=(self, *server))

    def see(self, part: Part) -> None:
        u, rows = part.updates, part.block.rows
        if not rows.start <= self._replicate < rows.stop:
            return
        path, own = u.trained.path, vars(u.own)
        assert path is not None
        found: dict[str, Any] = {k: getattr(path, k) for k in ("offsets", "gradients", "gates")}
        found |= {"last": u.trained.last_gradient, "mask": own.get("_mask")}
        found |= {"alpha": u.clipped.alpha, "noise": part.noise}
        found |= {k.removeprefix(_NOTED): v for k, v in own.items() if k.startswith(_NOTED)}
        found |= {"sent" + f" {k}" * (k != UPDATE): one.message for k, one in u.sent.items()}
        found |= {f"client_{key}": own[key] for key in u.before}
        row = self._replicate - rows.start
        self.parts.append({k: _array(v[row]) for k, v in found.items() if v is not None})

    def apply(self, x: Tensor, a: Tensor, own: Own, now: Now) -> Tensor:
        self.server |= {f"released {k}": v for k, v in now.released.items() if k != UPDATE}
        self.server["moved"] = self._last_word.apply(x, a, own, now)
        return self.server["moved"]


def _probed(rules: tuple[Any, ...], chain: Chain, probe: Callable[[str], Any]) -> tuple[Any, ...]:
    """Return the rules with a probe after each of the chain's that returns a new vector."""
    waiting, probed = [stage for stage in chain.stages if stage.result], []
    for rule in rules:
        probed.append(rule)
        if waiting and rule is waiting[0].rule:
            probed.append(probe(waiting.pop(0).result))
    return tuple(probed)


def _array(value: Any) -> Array:
    return np.array(value.detach().numpy() if isinstance(value, Tensor) else value, np.float64)


class Path:
    """The replicate of a case that the worked example follows, with every value of its rounds."""

    def __init__(self, case: Case, f: Functions):
        self._case, self._f, run = case, f, case.observed.run
        self.stages = Stages(run.method)
        self._recorder = recorder = _Recorder(case.replicate, self.stages)
        self.cohorts: list[Cohort] = []
        self.server: list[dict[str, Array]] = []  # by round, as is the next
        self._clients: list[dict[str, Array]] = []
        with torch.no_grad():
            for round_ in replace(run, method=recorder.method).rounds(watcher=recorder):
                self._keep(round_)
        self.models = np.array([self.server[0]["x"], *(one["next"] for one in self.server)])
        self.holds_everyone = all(
            one.copies is not None or one.clients.shape[1] == case.own.N for one in self.cohorts
        )
        self.groups = cache(self._groups)

    def _keep(self, round_: Round) -> None:
        now, parts, method = round_.now, self._recorder.parts, self.stages.method
        found = {"x": now.x, "next": round_.after.x, "A": round_.aggregate, "n": round_.noise}
        found |= self._recorder.server
        found |= {f"server_{key}": value for key, value in round_.after.server.items()}
        own = {name: _array(value[self._case.replicate]) for name, value in found.items()}
        for name, value in ("S", now.clip_norm), ("η_g", now.server_lr):
            own[name] = _array(value[self._case.replicate] if isinstance(value, Tensor) else value)
        steps = range(method.local_steps if "local_lr" in method.schedules else 0)
        own["η_l"] = _array([method.scheduled("local_lr", now, q) for q in steps])
        self.server.append(own)
        self.cohorts.append(round_.cohort)
        self._clients.append({name: np.concatenate([p[name] for p in parts]) for name in parts[0]})
        parts.clear()

    def _lots(self, t: int, r: int) -> list[tuple[int, bool, int]]:
        """(slot, whether in the cohort, how many clients), for those that the claim depends on."""
        cohort = self.cohorts[t]
        members = cohort.present[r].astype(int)
        others = (1 if cohort.copies is None else cohort.copies[r]) - members
        lots = [(True, members), *[(False, others)] * (self._case.everyone and self.holds_everyone)]
        return [(int(k), inside, int(n[k])) for inside, n in lots for k in np.flatnonzero(n)]

    def _noise(self, t: int, r: int) -> Any:
        """[slot, gradient]: which of its values ξ takes."""
        samples = self.cohorts[t].samples
        return None if samples is None or not self._f.terms else self._f.noise_draws(samples[r])

    def _groups(self, t: int) -> list[Group]:
        case, cohort, values = self._case, self.cohorts[t], dict(self._clients[t])
        if "noise_error" not in case.sides.reads:
            values.pop("noise", None)
        if (draws := self._noise(t, case.replicate)) is not None and self._f.terms:
            values["xi"] = self._f.terms.noise_values[0][draws]
        clients, alike = cohort.clients[case.replicate], dict[Any, list[tuple[int, int]]]()
        flat = np.concatenate([v.reshape(len(v), -1) for v in values.values()], 1)
        for slot, member, count in self._lots(t, case.replicate):
            key = not member, int(self._f.kinds[clients[slot]]), flat[slot].tobytes()
            alike.setdefault(key, []).append((slot, count))
        groups = []
        for (outside, kind, _), found in sorted(alike.items(), key=lambda pair: pair[0][:2]):
            slots, count = [slot for slot, _ in found], sum(n for _, n in found)
            name = f"{count:,} of kind {kind + 1}"
            if cohort.copies is None and count <= _MOST_NAMED:
                name = ", ".join(f"no. {k + 1}" for k in sorted(clients[slots]))
                name += f" (kind {kind + 1})" * (len(self._f.rows) > 1)
            own = {key: value[slots[0]] for key, value in values.items()}
            groups.append(Group(slots, kind, name, not outside, own))
        return groups

    def draws(self, t: int, r: int, named: bool = False, noisy: bool = True) -> str:
        """Replicate r's cohort and gradient noise in words: by kind, or else client by client."""
        f, cohort, noise = self._f, self.cohorts[t], self._noise(t, r) if noisy else None
        named, lots = named and cohort.copies is None, Counter[Any]()
        for slot, member, count in self._lots(t, r):
            client, xi = cohort.clients[r, slot], () if noise is None else tuple(noise[slot])
            if member or xi:
                lots[not member, client if named else f.kinds[client], xi] += count
        listed = []
        for (outside, who, xi), count in sorted(lots.items())[:_MOST_LISTED]:
            text = f"{count:,} of kind {who + 1}" if len(f.rows) > 1 else plural(count, "client")
            text = (f"client {who + 1}" if named else text) + " outside the cohort" * outside
            listed.append(
                text
                + (f" with ξ = {vector(f.terms.noise_values[0, [*xi]])}" if xi and f.terms else "")
            )
        listed += [GAP] * (len(lots) > _MOST_LISTED) + [*self._rules_draws(t, r)]
        return ", ".join(["no member"] * all(key[0] for key in lots) + listed)

    def _rules_draws(self, t: int, r: int) -> Iterator[str]:
        """Yield what the rules drew, if every outcome was run."""
        listed = self._case.observed.listed
        for site in listed.lottery.sites if listed else ():
            assert listed is not None
            what = f"{'subset' if site.ones else 'coin'}" + f" {site.order + 1}" * bool(site.order)
            what += f" of step {site.step}" * bool(site.step)
            drawn = ones_in(site)[listed.site_outcomes(t, site)[r]].astype(float)
            if site.owner != "client":
                yield f"the {_WHOSE[site.owner]} {what} = {vector(drawn[0])}"
                continue
            for slot, _, _ in self._lots(t, r)[:_MOST_LISTED]:
                yield f"client {slot + 1}'s {what} = {vector(drawn[slot])}"

    def log_chance(self) -> float | None:
        """Return the log probability of the path's cohorts and gradient noise, client by client.

        It is None for a scheme of cohorts, an objective or a rule whose law is not known here.
        """
        s, r, total = self._case.own, self._case.replicate, 0.0
        by_sampling = self.stages.method.cohorts in ("uniform", "weighted")
        if self.stages.method.draws or not (
            self._f.known and by_sampling and s.sampling in ("fixed", "poisson")
        ):
            return None
        for t, cohort in enumerate(self.cohorts):
            size, rate = int(cohort.present[r].sum()), s.P / s.N
            if s.sampling == "fixed":
                total -= math.log(math.comb(s.N, s.P))
            elif rate < 1:
                total += size * math.log(rate) + (s.N - size) * math.log1p(-rate)
            if (noise := self._noise(t, r)) is not None and self._f.terms:
                logs = np.log(self._f.terms.noise_chances[0][noise]).sum(1)
                total += sum(logs[slot] * count for slot, _, count in self._lots(t, r))
        return total
