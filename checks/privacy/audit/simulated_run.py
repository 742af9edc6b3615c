"""The simulator as the target of an audit of whole runs: its noise, checkpoints and sampler."""

from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from fedbound.checks.accounted import NoArgument, account
from fedbound.checks.judging.evidence import Array
from fedbound.checks.privacy.audit.attack import Sampler
from fedbound.checks.privacy.audit.cohorts import Schedule
from fedbound.checks.privacy.audit.probes import Probe
from fedbound.checks.privacy.audit.run import RunClaim, RunTarget, claim_of
from fedbound.checks.privacy.audit.simulated import Staged, sending_anything
from fedbound.sim.algorithm.draws import Cohort, RandomDraws
from fedbound.sim.algorithm.problem import Problem
from fedbound.sim.algorithm.secret import Secret
from fedbound.sim.algorithm.step import Watcher, step
from fedbound.sim.compute import by_name
from fedbound.sim.compute.devices import threads
from fedbound.sim.config.assemble import method_of
from fedbound.sim.config.protocol import Protocol
from fedbound.sim.config.run import Config
from fedbound.sim.errors import InputError
from fedbound.sim.problems.binding import bind
from fedbound.sim.problems.objective import objective_problem
from fedbound.sim.store.checkpoint import read_checkpoint, write_checkpoint

_MOST_STATES = 2**24  # numbers that the clients of one batch of runs may keep


def simulated_run(claim: Protocol, clients: int | None, seed: int) -> tuple[RunTarget, RunClaim]:
    """Return the simulator under secret keys that `seed` fixes, and what it claims."""
    method, size, rounds = method_of(claim), claim.cohort_size, claim.rounds
    clients = clients or 2 * size * max(
        claim.separation, -(-rounds // claim.participations(rounds))
    )
    try:
        account(method, clients)
    except NoArgument as reason:
        raise InputError(f"there is no claim to test, since {reason}.") from None
    seeds = count(int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]) >> 1)

    def sending(updates: Array, sizes: list[int], cohort_size: int) -> tuple[Config, Problem]:
        config = sending_anything(
            updates, sizes, claim.clip_norm, {"rounds": 1, "cohort_size": 1, "noise_multiplier": 0}
        )
        steps = config.protocol.model_dump(include={"local_lr", "server_lr"})
        protocol = claim.model_copy(update=steps | {"cohort_size": cohort_size})
        config = config.model_copy(update={"protocol": protocol, "engine": "batched"})
        with np.errstate(over="ignore"):  # to infinity, in float32
            return config, objective_problem(config, torch.device("cpu"))

    def sampler(probe: Probe, resumed_at: int | None) -> Sampler:
        """Each round has clients of its own, who send that round's updates.

        One whose update is zero stays away, since a rule could still make it send something.
        """
        width = len(probe.updates)
        updates = np.concatenate([sent for sent, _ in probe.calls])
        config, problem = sending(updates, probe.sizes, width)
        staged = method_of(config.protocol)

        def arrange(t: int, drawn: Cohort) -> Cohort:
            members = np.tile(t * width + np.arange(width), (len(drawn.clients), 1))
            return Cohort(members, (updates != 0).any(1)[members], None)

        @threads(1)
        @torch.inference_mode()
        def batch(trials: int) -> Array:
            seed = next(seeds)
            draws = Staged(problem, staged, seed, trials, Secret(seed.to_bytes(16)))
            draws.arrange, run = arrange, bind(config, draws)
            state, released = run.start(), []
            for t in range(rounds):
                if t == resumed_at:
                    with TemporaryDirectory() as folder:
                        write_checkpoint(Path(folder), problem, state)
                        state = read_checkpoint(Path(folder), problem, run.start())
                round_ = step(run, state, Watcher())
                released.append((round_.aggregate + round_.noise) / round_.now.clip_norm)
                state = round_.after
            return torch.cat(released, 1).double().numpy()

        most = max(1, _MOST_STATES // updates.size)
        return lambda trials: np.concatenate(
            [batch(min(most, trials - k)) for k in range(0, trials, most)]
        )

    _, users = sending(np.zeros((clients, 1)), [1], size)
    users.keys = by_name.keys_of(map(str, range(clients)))

    def cohorts() -> Schedule:
        seed = next(seeds)
        draws = RandomDraws(users, method, seed, 1, Secret(seed.to_bytes(16)))
        drawn = map(draws.cohort, range(rounds))
        return [cohort.clients[cohort.present].tolist() for cohort in drawn]

    return RunTarget(sampler, True, cohorts), claim_of(claim, clients, own=True)
