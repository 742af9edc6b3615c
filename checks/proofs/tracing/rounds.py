"""The real round and its measurements, on a problem and on draws that are all unknown."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedbound.checks.judging.claim import Claim
from fedbound.checks.judging.given import NO_CLIP
from fedbound.checks.proofs.tracing.clients import Group, shares_of
from fedbound.checks.proofs.tracing.clipping import Clipping
from fedbound.checks.proofs.tracing.expressions import (
    ONE,
    ZERO,
    Number,
    Unknown,
    is_plain,
    is_zero,
    same,
)
from fedbound.checks.proofs.tracing.functions import FunctionClass, Functions
from fedbound.checks.proofs.tracing.knowledge import Knowledge
from fedbound.checks.proofs.tracing.randomness import Randomness
from fedbound.checks.proofs.tracing.rule_draws import Drawn, SharedCoins, Uniform
from fedbound.checks.proofs.tracing.settings import Settings
from fedbound.checks.proofs.tracing.tensors import (
    WIDTH,
    Member,
    TracedTensors,
    entries_of,
    vectors_of,
)
from fedbound.sim.algorithm.builtin.momentum import Momentum
from fedbound.sim.algorithm.chance import HEADS, TAILS, Chance, Site
from fedbound.sim.algorithm.draws import Cohort, Purpose, RandomDraws
from fedbound.sim.algorithm.engines import train_batched
from fedbound.sim.algorithm.method import Method
from fedbound.sim.algorithm.problem import (
    Constants,
    Evaluation,
    Indices,
    Local,
    Optimum,
    Problem,
    Uniforms,
)
from fedbound.sim.algorithm.rules import UPDATE, Now, overrides
from fedbound.sim.algorithm.state import ClientStates, State, first_state, state_shapes
from fedbound.sim.algorithm.step import Round, Simulator, Watcher, step
from fedbound.sim.algorithm.user.validation import sites_of
from fedbound.sim.compute.blocks import Block
from fedbound.sim.config.assemble import method_of
from fedbound.sim.config.protocol import Protocol
from fedbound.sim.measure.catalogue import QUANTITIES
from fedbound.sim.measure.for_proofs import UNSTORED
from fedbound.sim.measure.meter import simulate
from fedbound.sim.measure.quantity import Detail
from fedbound.sim.measure.user import extra_quantities
from fedbound.sim.trace.shadow import Untraceable, Values

_PROBE = 1e-3  # a σ, to see whether a release's noise is in proportion to it
_MOST_SHARED_COINS = 2  # in a trace, which each of them doubles


class Rounds:
    """One traced run of a claim's algorithm.

    Attributes:
        declared: The quantities that can be measured, by name.
        starts: For each round that was run, the number of draws before it.
        first_state: The vectors that the run started from, by their names as quantities.
    """

    def __init__(
        self, claim: Claim, settings: Settings, knowledge: Knowledge, groups: list[Group], T: Any
    ):
        s, options = settings.plain, settings.subject.options
        self._knowledge, self.groups, self._T = knowledge, groups, T
        self.equal_shares = same(s.unevenness, ONE)
        self.randomness = Randomness(knowledge, groups, s, options.cohorts)
        if options.cohorts in ("weighted", "cyclic") and not self.randomness.everyone:
            raise Untraceable(f"{options.cohorts} cohorts that leave clients out")
        if options.correlated or options.limited:
            raise Untraceable("correlated noise, or limits on participation")
        if not same(s.kappa, ONE):
            raise Untraceable("a mask")
        assumed = FunctionClass(s.L, False, s.mu, settings.least_mu, s.sigma_g, s.G, None, s.L_f)
        stepping = any(r.is_step for r in knowledge.variables.ranges)
        self.functions = Functions(knowledge, groups, assumed, relative=stepping)
        self.clipping = Clipping(knowledge, groups)
        self.tensors = TracedTensors(knowledge, self.randomness, self.clipping, s.d)
        self.starts, self.first_state = list[int](), dict[str, list[Number]]()
        self.coins, self.asked = SharedCoins([], set()), itertools.count(1)
        self._first: State | None = None
        self._branch = ""  # marks the points of one way for the shared coins to fall
        problem = _Unknowns(self, noisy=not is_zero(s.sigma_l), clients=self._value(s.N, ()))
        draws = _Draws(problem, self._method(settings), self, s.P, options.cohorts == "uniform")
        self._run = _OneRound(problem, draws.method, draws, train_batched, problem.clients)
        self._extra = extra_quantities(self._run, claim.quantities, allowances=False)
        self.declared = QUANTITIES | UNSTORED | self._extra
        # A state that has WIDTH entries for a wider model too is no vector like the model.
        self._wider = state_shapes(draws.method, torch.ones(WIDTH + 1, dtype=torch.float64))

    @property
    def has_state(self) -> bool:
        """Whether the algorithm keeps anything but the model between rounds."""
        state = first_state(self._run.method, self._run.problem.start[None], 1)
        return bool(state.server or state.clients.table)

    def branches(self) -> list[SharedCoins]:
        """Return each way for the shared coins, and the server's, to fall."""
        sites = [site for site in sites_of(self._run.method, WIDTH) if site.owner != "client"]
        places = [*itertools.product(range(self._T or 1), sites)]
        if any(site.entries > 1 for site in sites):
            raise Untraceable("a vector that is drawn for all clients")
        if len(places) > _MOST_SHARED_COINS:
            raise Untraceable("so many shared coins")
        if places and not self.randomness.everyone:
            raise Untraceable("shared coins together with sampled cohorts")
        sides = itertools.product((True, False), repeat=len(places))
        return [SharedCoins(places, {*itertools.compress(places, heads)}) for heads in sides]

    def name_of_model(self, later: int = 0) -> str:
        """Return the name of the latest round's model, or with `later` of the next."""
        return f"x{max(len(self.starts), 1) + later}{self._branch}"

    def require_before_sampling(self, values: Values, t: int) -> None:
        """Raise Untraceable unless these numbers are independent of round t's cohort.

        A member's number then has the same law as any client's.
        """
        latest = self._knowledge.variables.time_of(self._knowledge.used(values.flat))
        if any(self.starts[t] < time <= latest for time in self.randomness.sampling_times):
            raise Untraceable("a member's quantity that depends on who else is in the cohort")

    def _value(self, number: Number, shape: tuple[int, ...] = (1,)) -> Any:
        """Return a hyperparameter as a tensor, or a fixed size as the integer that rules expect."""
        if not shape:
            return int(number) if is_plain(number) else self.tensors.size(number)
        return self.tensors.tensor(np.full(shape, number, object))

    def _method(self, settings: Settings) -> Method:
        s = settings.plain
        sizes = {"rounds": self._T or 1, "local_steps": s.Q, "cohort_size": 1}
        sizes["cohort_size"] = int(s.P) if is_plain(s.P) else 1
        sigma = float(s.sigma) if is_plain(s.sigma) else _PROBE
        keys: dict[str, Any] = settings.subject.options.options() | sizes
        method = method_of(
            Protocol.model_construct(**keys, local_lr=1, clip_norm=1, noise_multiplier=sigma)
        )
        releases = method.releases
        if not is_plain(s.sigma):
            if len(releases) > 1 or releases[UPDATE].noise_multiplier != _PROBE:
                raise Untraceable("releases that share a free σ")
            releases = {UPDATE: replace(releases[UPDATE], noise_multiplier=self._value(s.sigma))}
        pulls = not is_zero(s.lam)
        if self._T is None and any(
            t.spans_the_run for t in settings.subject.options.schedules.values()
        ):
            raise Untraceable("a schedule")
        return replace(
            self._with_options(method, settings),
            rounds=self._T or self._value(Unknown("the number of rounds"), ()),
            cohort_size=self._value(s.P, ()),
            cohorts="uniform",  # what they change is in the draws
            local_lr=self._value(s.eta_l),
            server_lr=self._value(s.eta_g),
            clip_norm=NO_CLIP if isinstance(s.S, float) else self._value(s.S),
            releases=releases,
            noise_at="server",  # the sum has the same law
            blur=replace(
                method.blur, lam=pulls and self._value(s.lam), always=pulls and s.gate == "always"
            ),
        )

    def _with_options(self, method: Method, settings: Settings) -> Method:
        """Return the method with tensors in place of its `FREE_OPTIONS`."""
        rules, schedules = method.server_rules, dict(method.schedules)
        for path in settings.free_options:
            value, key = self._value(settings.values[path]), path.removesuffix("_schedule.over")
            if key in schedules:
                schedules[key] = replace(schedules[key], over=value[0])
            else:
                rules = tuple(Momentum(value) if isinstance(r, Momentum) else r for r in rules)
        return replace(method, server_rules=rules, schedules=schedules)

    def measure(
        self, names: Collection[str], any_start: bool, apart: bool, coins: SharedCoins
    ) -> dict[str, Values]:
        """Run the rounds, and return these quantities as [entry, replicate, round, client, step].

        The first round starts from any model, and with `any_start` from any state. With `apart`, so
        does every other. A quantity that is a number has no axis of entries. Called again with
        other `coins`, it starts from the same state.
        """
        details = (self.declared[name].detail for name in names)
        detail = functools.reduce(Detail.__or__, details, Detail.BASIC)
        found: dict[str, list[Values]] = {name: [] for name in names}
        with self.tensors.active():
            self._branch += "b" * bool(self._first)
            self._first = first = self._first or self._start(0, any_start)
            table = {name: states.clone() for name, states in first.clients.table.items()}
            state, self.coins, self.starts = first._replace(clients=ClientStates(table)), coins, []
            for t in range(self._T or 1):
                self.starts.append(self._knowledge.draws)
                self.randomness.begin_round()
                state = self._start(t, any_start=True) if t and apart else state
                record = next(simulate(self._run, lambda _: detail, state, self._extra, names))
                for name in names:
                    if name not in record.measured:
                        raise Untraceable(f"the quantity {name}")
                    found[name].append(self.tensors.values_of(record.measured[name]).copy())
                state = record.after
        return {name: self._arranged(name, rounds) for name, rounds in found.items()}

    def _arranged(self, name: str, rounds: list[Values]) -> Values:
        quantity, slots = self.declared[name], self._run.problem.clients
        shape = 1, len(rounds), slots if quantity.by_client else 1, -1
        if quantity.vector and rounds[0].shape[-1] != WIDTH:
            raise Untraceable(f"{name}, which is not a vector like the model")
        whole = np.stack(rounds)
        return (
            np.moveaxis(whole.reshape(*shape, WIDTH), -1, 0)
            if quantity.vector
            else whole.reshape(shape)
        )

    def _start(self, t: int, any_start: bool) -> State:
        self.functions.restart()
        optimum = self.functions.optimum
        x = self._knowledge.new(f"x{t + 1}", f"x{t + 1}" + " − x*" * bool(optimum), "vector")
        self.first_state.setdefault("x", [x := x + (optimum.points[0] if optimum else ZERO)])
        self._run.problem.first = start = self.tensors.tensor(entries_of([x]))  # type: ignore[attr-defined]
        if not any_start:
            return self._run.start()
        usual = first_state(self._run.method, start, self._run.problem.clients)
        server = {k: self._any(f"server_{k}", v, by_client=False) for k, v in usual.server.items()}
        table = {k: self._any(f"client_{k}", v, True) for k, v in usual.clients.table.items()}
        round_ = t if self._T else self._value(Unknown("the round's number"), ())
        return State(round_, start, server, ClientStates(table))

    def _any(self, name: str, usual: Tensor, by_client: bool) -> Tensor:
        """Return a state that could be any vector."""
        if usual.shape[1 + by_client :] != (WIDTH,) or self._wider[name] == (WIDTH,):
            return self.tensors.tensor(np.full(usual.shape, Unknown(f"the state {name}"), object))
        owners = self.groups if by_client else [Group("", (0,), ONE)]
        vectors = [v for group in owners for v in group.new(self._knowledge, name, name, "vector")]
        self.first_state.setdefault(name, vectors)
        return self.tensors.tensor(entries_of(vectors).reshape(usual.shape))


@dataclass(frozen=True)
class _OneRound(Simulator):
    def rounds(self, state: State | None = None, watcher: Watcher | None = None) -> Iterator[Round]:
        """Only the next one, since the round's number may be unknown."""
        assert state is not None
        yield step(self, state, watcher or Watcher())

    def now(self, state: State) -> Now:
        """Without the model's shapes, and with a clip norm that no range of floats limits."""
        now, method = super().now(state), self.method
        if not any(overrides(rule, "clip_norm") for rule in method.server_rules):
            now = now._replace(clip_norm=method.scheduled("clip_norm", now))
        return now._replace(shapes=None)  # type: ignore[arg-type]


class _Unknowns(Problem):
    """Clients whose losses are any functions."""

    uses_autograd, gradient_cost, tensors = False, WIDTH, {"x": (WIDTH,)}
    first: Tensor

    def __init__(self, rounds: Rounds, noisy: bool, clients: Any):
        self.run, self._stated, self.sample_width = rounds, clients, int(noisy)
        shares = shares_of(rounds.groups)
        self.clients, self.start = len(shares), torch.zeros(WIDTH, dtype=torch.float64)
        if not all(shares):
            self.shares = np.array([float(share * self.clients) for share in shares])

    @property
    def stated_clients(self) -> Any:
        return self._stated

    @functools.cached_property
    def optimum(self) -> Optimum | None:  # type: ignore[override]
        best, tensor = self.run.functions.optimum, self.run.tensors.tensor
        return Optimum(tensor(entries_of(best.points)), tensor(best.values)) if best else None

    @functools.cached_property
    def disagreement(self) -> Tensor | None:  # type: ignore[override]
        best, functions = self.run.functions.optimum, self.run.functions
        return self.run.tensors.tensor([best.values[0] - functions.mean_floor()]) if best else None

    def starts(self, replicates: int) -> Tensor:
        return self.first

    def local(self, x: Tensor, clients: Indices, samples: Uniforms | None) -> Local:
        return _Gradients(self.run, x, samples is not None)

    def evaluate(self, x: Tensor) -> Evaluation:
        tensors, functions = self.run.tensors, self.run.functions
        (point,) = vectors_of(tensors.values_of(x))
        at = functions.mean_at(point, self.run.name_of_model(x is not self.first))
        scale = tensors.tensor([Unknown("the size of rounding")])
        gradient = tensors.tensor(entries_of(at.gradients))
        return Evaluation(tensors.tensor(at.values), gradient, scale, scale)

    def client_gradient(self, point: Tensor, client: int, sample: Uniforms | None) -> Tensor:
        raise TypeError("a trace answers all clients at once")

    def constants(self) -> Constants:
        return Constants()


class _Gradients(Local):
    width = WIDTH

    def __init__(self, run: Rounds, x: Tensor, noisy: bool):
        self._run, self._x, self._noisy = run, x, noisy

    def gradient(self, u: Tensor, q: int) -> Tensor:
        return self._at(u, self._run.name_of_model() + f",{q}" * bool(q))

    def again(self, u: Tensor, q: int) -> Tensor:
        if self._noisy:  # nothing is assumed of how its noise relates to the first gradient's
            raise Untraceable("a second noisy gradient on one batch")
        return self._at(u, f"w{next(self._run.asked)}")

    def _at(self, u: Tensor, name: str) -> Tensor:
        run = self._run
        points = vectors_of(run.tensors.values_of(self._x[:, None] + u))
        found = run.functions.gradients(points, name)
        found = run.randomness.noisy(found, name) if self._noisy else found
        return run.tensors.tensor(entries_of(found)[None])


class _Draws(RandomDraws):
    """Every slot is a `Member`, which stands for its share of a cohort of P on average."""

    weighs = True

    def __init__(self, problem: Problem, method: Method, run: Rounds, size: Number, uniform: bool):
        super().__init__(problem, method, seed=0, replicates=1)
        slots = np.arange(problem.clients)[None]
        members = np.array([[Member(share * size) for share in shares_of(run.groups)]], object)
        present, counts = np.ones(slots.shape, bool), np.ones(slots.shape)
        uneven = np.asarray(Unknown("who is in a cohort that is not uniform"), object)
        run.tensors.stand_for(torch.from_numpy(present), members if uniform else uneven)
        run.tensors.stand_for(torch.from_numpy(counts), members)
        samples = np.zeros((*slots.shape, 1, 1)) if problem.sample_width else None
        self._cohort, self._run = Cohort(slots, present, samples, draws=counts), run  # type: ignore[arg-type]

    def cohort(self, t: int) -> Cohort:
        return self._cohort

    def rule_values(self, site: Site, chance: Chance, like: Tensor) -> Tensor:
        run = self._run
        if site.owner != "client":
            if (place := (len(run.starts) - 1, site)) not in run.coins.places:
                raise Untraceable("a draw in a branch that the rule's trial never took")
            return like.new_full((1, 1, 1), HEADS if place in run.coins.heads else TAILS)
        if is_plain(run.tensors.d) and site.ones > run.tensors.d:
            raise Untraceable("a subset with more entries than the model")
        place = run.randomness.round, site
        each = Drawn(place, site.ones / run.tensors.d) if site.ones else Uniform(place)
        return run.tensors.tensor(np.full((1, 1, site.entries), each, object))

    def weigh(self, site: Site, chance: Chance, chances: Tensor) -> None:
        coins, place = self._run.coins, (len(self._run.starts) - 1, site)
        for one in self._run.tensors.values_of(chances).flat if site.owner != "client" else ():
            if not (is_plain(one) and same(one, coins.chances.setdefault(place, one))):
                raise Untraceable("a coin whose chance depends on the run or the setting")

    def samples(self, t: int, purpose: Purpose) -> Any:
        raise Untraceable("a quantity that is itself an expectation over the gradients' noise")

    def noise(self, t: int, slots: int, message: int, width: int) -> Callable[[Block], Tensor]:
        if width != WIDTH:
            raise Untraceable("a message that is not a vector like the model")
        noise = self._run.randomness.standard_normal(f"z{len(self._run.starts)}")
        return lambda _: self._run.tensors.tensor(entries_of([noise])[None])
