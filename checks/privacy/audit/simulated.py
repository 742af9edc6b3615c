"""The simulator as a source of outputs: whole rounds, through the code that `run` uses."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedbound.checks.judging.evidence import Array
from fedbound.checks.privacy.audit import probes
from fedbound.checks.privacy.audit.attack import Sampler
from fedbound.checks.privacy.audit.family import Family, Target
from fedbound.checks.privacy.audit.probes import Probe
from fedbound.checks.privacy.audit.statistics import statistics_family
from fedbound.checks.privacy.audit.support import SupportAttack
from fedbound.sim.algorithm.draws import Cohort, Draws, RandomDraws
from fedbound.sim.algorithm.rules import Now, Own, ServerRule
from fedbound.sim.algorithm.secret import Secret
from fedbound.sim.compute.devices import threads
from fedbound.sim.compute.threads import side_by_side
from fedbound.sim.config.assemble import method_of
from fedbound.sim.config.objective import Objective
from fedbound.sim.config.protocol import Protocol
from fedbound.sim.config.run import Config
from fedbound.sim.problems.binding import bind
from fedbound.sim.problems.objective import objective_problem

_START = 64.0
_FAR_CENTRE = -1e38  # which no local step reaches, so the gradient stays as it is

_PLAIN: dict[str, dict[str, Any]] = {
    "noise at the clients": {"noise_at": "clients"},
    "noise at the server": {"noise_at": "server"},
}
# `blur` is λη_l here.
_OPTIONS: dict[str, dict[str, Any]] = {
    "LUS by utility": {"sparsity": 0.5},
    "LUS by magnitude": {"sparsity": 0.5, "sparsity_score": "magnitude", "noise_at": "server"},
    "three local steps": {"local_steps": 3},
    "BLUR": {"local_steps": 3, "blur": 0.5, "noise_at": "server"},
    "BLUR and LUS": {"local_steps": 3, "blur": 0.5, "blur_gate": "always", "sparsity": 0.5},
}
_SECRET: dict[str, dict[str, Any]] = {"secret noise": {"secret": True}}


def sending(
    updates: Array, tensor_sizes: list[int] | None, clip_norm: float, **protocol: Any
) -> Config:
    """A config whose clients send these updates, given in units of the clip norm.

    Far from its centre a Huber client's gradient is its weights, and so one step gives any update.
    """
    objective = Objective(
        shape="huber",
        weights=(0.0 - updates).tolist(),
        start=[_START] * updates.shape[1],
        tensor_sizes=tensor_sizes,
    )
    server_lr = min(max(1 / clip_norm, 1e-30), 1e30)  # so that a step shows beside x
    rules = Protocol(clip_norm=clip_norm, local_lr=clip_norm, server_lr=server_lr, **protocol)
    return Config(objective=objective, protocol=rules, device="cpu")


class Staged(RandomDraws):
    """Draws whose cohorts an audit has arranged."""

    arrange: Callable[[int, Cohort], Cohort]

    def cohort(self, t: int) -> Cohort:
        return self.arrange(t, super().cohort(t))


@dataclass(frozen=True)
class _RealisedDivisor(ServerRule):
    """It reads the cohort's size from the draws, which no true server rule can."""

    draws: Draws

    def direction(self, a: Tensor, own: Own, now: Now) -> Tensor:
        members = torch.tensor(self.draws.cohort(now.round).present).sum(1, keepdim=True)
        return a * (now.cohort_size / members.clamp(min=1))


def simulated_sampler(
    config: Config,
    stream: np.random.SeedSequence,
    *,
    last_is_absent: bool = False,
    realised_divisor: bool = False,
    members: NDArray[np.bool_] | None = None,
    secret: bool = False,
) -> Sampler:
    """An output is all that the run gives away: each round's step, and then the server's states.

    `realised_divisor` divides each sum by the cohort's size. `members` [round, client] takes the
    place of sampling. `secret` draws as a private run does, under keys that `stream` fixes.
    """
    config = config.model_copy(update={"engine": "batched"})
    problem, method = objective_problem(config, torch.device("cpu")), method_of(config.protocol)
    seeds, protocol = count(int(stream.generate_state(1, np.uint64)[0])), config.protocol

    def arrange(t: int, drawn: Cohort) -> Cohort:
        if members is not None:
            clients = np.tile(np.flatnonzero(members[t]), (len(drawn.clients), 1))
            return Cohort(clients, np.ones(clients.shape, bool), None)
        # Without the last, this is Poisson sampling at the same rate from a smaller population.
        return drawn._replace(
            present=drawn.present & (drawn.clients < problem.clients - last_is_absent)
        )

    @threads(1)
    @torch.inference_mode()
    def sample(trials: int) -> Array:
        seed = next(seeds)
        draws = Staged(problem, method, seed, trials, Secret(seed.to_bytes(16)) if secret else None)
        draws.arrange, run = arrange, bind(config, draws)
        if realised_divisor:
            rules = _RealisedDivisor(draws), *method.server_rules
            run = replace(run, method=replace(method, server_rules=rules))
        steps, states = [], []
        for round_ in run.rounds():
            steps.append((round_.after.x - round_.now.x).double())
            states += [value.reshape(trials, -1).double() for value in round_.after.server.values()]
        scale = protocol.server_lr * protocol.clip_norm
        return torch.cat([torch.cat(steps, 1) / scale, *states], 1).numpy()

    return sample


def simulator_targets(clip_norm: float, noise_multiplier: float, seed: int) -> list[Target]:
    """Plain rounds, with the noise added by the clients and with it added by the server."""
    return _targets(_PLAIN, clip_norm, noise_multiplier, np.random.SeedSequence(seed))


def simulator_families(clip_norm: float, noise_multiplier: float, seed: int) -> list[Family]:
    """The further probes on plain rounds, the plain ones on each option, and the statistics'."""
    streams = np.random.SeedSequence(seed, spawn_key=(0,))  # not those of `simulator_targets`
    plain = _targets(_PLAIN, clip_norm, noise_multiplier, streams)
    options = _targets(_OPTIONS, clip_norm, noise_multiplier, streams)
    secret = _targets(_SECRET, clip_norm, noise_multiplier, streams)
    both = [plain[0], options[-1]]
    return [
        *(
            Family(f"plain, with {name}", probes.plain, [target], 1 / 40, SupportAttack)
            for name, target in zip(_OPTIONS, options, strict=True)
        ),
        Family("one entry", probes.one_entry, plain, 1 / 40, SupportAttack),
        Family("one entry, with secret noise", probes.one_entry, secret, 1 / 40, SupportAttack),
        Family("consecutive, with secret noise", probes.consecutive, secret, 1 / 300),
        Family("carried over", probes.carried_over, both, 1 / 300),
        Family("consecutive", probes.consecutive, both, 1 / 300),
        Family("large tensors", probes.wide, plain[:1], 1 / 1000, SupportAttack),
        Family("non-finite", probes.non_finite, both, 1 / 1000),
        statistics_family(noise_multiplier, streams.spawn(1)[0]),
    ]


def _targets(
    settings: dict[str, dict[str, Any]],
    clip_norm: float,
    noise_multiplier: float,
    streams: np.random.SeedSequence,
) -> list[Target]:
    def sampler(rules: dict[str, Any], probe: Probe) -> Sampler:
        cohorts = [updates for updates, _ in probe.calls]
        turns = np.repeat(np.arange(len(cohorts)), [len(updates) for updates in cohorts])
        members = turns == np.arange(len(cohorts))[:, None]
        rules = rules | {
            "rounds": len(cohorts),
            "cohort_size": len(probe.updates),
            "noise_multiplier": noise_multiplier,
            "blur": rules.get("blur", 0) / clip_norm,
        }
        secret = rules.pop("secret", False)
        config = sending_anything(np.concatenate(cohorts), probe.sizes, clip_norm, rules)
        with np.errstate(over="ignore"):  # to infinity, in float32
            return simulated_sampler(
                config,
                streams.spawn(1)[0],
                members=members if len(cohorts) > 1 else None,
                secret=secret,
            )

    return [
        Target(partial(sampler, rules), f"simulator: {name}", _at_once)
        for name, rules in settings.items()
    ]


def _at_once(work: Callable[[Any], Array], samplers: list[Any]) -> list[Array]:
    """Give each sampler a core. They have their own seeds, so the outputs are the same."""
    with side_by_side(work, samplers, torch.get_num_threads()) as results:
        return [*results]


def sending_anything(
    updates: Array, tensor_sizes: list[int], clip_norm: float, rules: dict[str, Any]
) -> Config:
    """As `sending`, but over several local steps, and with numbers that no config may hold."""
    config = sending(np.zeros(updates.shape), tensor_sizes, clip_norm, **rules)
    assert config.objective is not None
    rows = {
        "weights": (0.0 - updates / config.protocol.local_steps).tolist(),
        "centers": np.full(updates.shape, _FAR_CENTRE).tolist(),
    }
    return config.model_copy(update={"objective": config.objective.model_copy(update=rows)})
