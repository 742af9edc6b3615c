"""The simulator as a source of outputs: whole rounds, through the code that `run` uses."""

from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch

from fedbound.checks.judging.evidence import Array
from fedbound.checks.privacy.audit import probes
from fedbound.checks.privacy.audit.attack import Sampler
from fedbound.checks.privacy.audit.family import Family, Target
from fedbound.checks.privacy.audit.probes import Probe
from fedbound.checks.privacy.audit.support import SupportAttack
from fedbound.sim.algorithm.draws import Cohort, RandomDraws
from fedbound.sim.algorithm.problem import Indices
from fedbound.sim.algorithm.secret import Secret
from fedbound.sim.compute.devices import threads
from fedbound.sim.config.run import Config, Objective, Protocol
from fedbound.sim.measure.simulation import bind
from fedbound.sim.problems.build import build_problem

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


def simulated_sampler(
    config: Config,
    stream: np.random.SeedSequence,
    *,
    last_is_absent: bool = False,
    realised_divisor: bool = False,
    turns: Indices | None = None,
    secret: bool = False,
) -> Sampler:
    """An output is the steps of all the run's rounds, which is what its models give away.

    `realised_divisor` rescales each step as if the sum were divided by the cohort's size.
    `turns` takes the place of sampling: it gives the one round in which each client takes part.
    `secret` draws by the generator of private runs, under keys that `stream` fixes.
    """
    config = config.model_copy(update={"engine": "batched"})
    problem, protocol = build_problem(config, device=torch.device("cpu")), config.protocol
    seeds = count(int(stream.generate_state(1, np.uint64)[0]))

    @threads(1)
    @torch.inference_mode()
    def sample(trials: int) -> Array:
        seed = next(seeds)
        key = Secret(seed.to_bytes(16)) if secret else None
        run = bind(config, problem, RandomDraws(problem, protocol, seed, trials, key))
        x, steps = run.start(), []
        for t in range(protocol.rounds):
            cohort = run.draws.cohort(t)
            if last_is_absent:  # Poisson sampling at the same rate, from a smaller population
                stays = cohort.clients < problem.clients - 1
                cohort = cohort._replace(present=cohort.present & stays)
            if turns is not None:
                clients = np.tile(np.flatnonzero(turns == t), (trials, 1))
                cohort = Cohort(clients, np.ones(clients.shape, bool), None)
            round_ = run.round(t, x, cohort)
            step = round_.next_x - x
            if realised_divisor:
                step *= protocol.cohort_size / torch.tensor(cohort.present).sum(1, True).clamp(
                    min=1
                )
            x = x + step
            steps.append(step)
        return torch.cat(steps, 1).double().numpy() / (protocol.server_lr * protocol.clip_norm)

    return sample


def own_targets(clip_norm: float, noise_multiplier: float, seed: int) -> list[Target]:
    """Plain rounds, with the noise added by the clients and with it added by the server."""
    return _targets(_PLAIN, clip_norm, noise_multiplier, np.random.SeedSequence(seed))


def own_families(clip_norm: float, noise_multiplier: float, seed: int) -> list[Family]:
    """The further probes on plain rounds, and the plain ones on each of the protocol's options."""
    streams = np.random.SeedSequence(seed, spawn_key=(0,))  # apart from those of `own_targets`
    plain = _targets(_PLAIN, clip_norm, noise_multiplier, streams)
    options = _targets(_OPTIONS, clip_norm, noise_multiplier, streams)
    secret = _targets(_SECRET, clip_norm, noise_multiplier, streams)
    both = [plain[0], options[-1]]
    return [
        *(Family(probes.plain, [target], 1 / 40, SupportAttack) for target in options),
        Family(probes.one_entry, plain, 1 / 40, SupportAttack),
        Family(probes.one_entry, secret, 1 / 40, SupportAttack),
        Family(probes.consecutive, secret, 1 / 300),
        Family(probes.carried_over, both, 1 / 300),
        Family(probes.consecutive, both, 1 / 300),
        Family(probes.wide, plain[:1], 1 / 1000, SupportAttack),
        Family(probes.non_finite, both, 1 / 1000),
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
        rules = rules | {
            "rounds": len(cohorts),
            "cohort_size": len(probe.updates),
            "noise_multiplier": noise_multiplier,
            "blur": rules.get("blur", 0) / clip_norm,
        }
        secret = rules.pop("secret", False)
        config = _sending_anything(np.concatenate(cohorts), probe.sizes, clip_norm, rules)
        with np.errstate(over="ignore"):  # to infinity, in float32
            return simulated_sampler(
                config,
                streams.spawn(1)[0],
                turns=turns if len(cohorts) > 1 else None,
                secret=secret,
            )

    return [
        Target(partial(sampler, rules), f"simulator: {name}") for name, rules in settings.items()
    ]


def _sending_anything(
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
