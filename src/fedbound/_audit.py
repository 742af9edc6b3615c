"""The audit as a function. It does not import torch, unless the simulator is audited."""

from pathlib import Path
from typing import Any

from fedbound._api import require_clients, require_seed
from fedbound._privacy import protocol_of
from fedbound.checks.judging.subject import AnyAlgorithm, subject_of
from fedbound.checks.privacy.audit.result import Audit
from fedbound.sim.config.correlation import Correlation
from fedbound.sim.config.file import read_config
from fedbound.sim.config.options import Options
from fedbound.sim.errors import InputError
from fedbound.sim.files.user_code import load_callable

_TRIALS = 1000, 10**8
_MOST_ROUNDS = 512


def audit(
    mechanism: Any = None,
    *,
    clip_norm: float,
    noise_multiplier: float,
    delta: float = 1e-5,
    trials: int | None = None,
    seed: int = 0,
    algorithm: AnyAlgorithm | None = None,
    rounds: int | None = None,
    clients: int | None = None,
    cohort_size: int | None = None,
    **correlation: Any,
) -> Audit:
    """Test the privacy of a noisy aggregation or a whole run by attacking it, and bound ε below.

    The mechanism claims to clip each update and to add Gaussian noise to their sum. The attacks try
    to tell its outputs with a planted client from those without. If one does better than the claim
    allows, the claim is false. docs/privacy.md has the method.

    Args:
        mechanism: Your function `mechanism(updates, example_counts)`, or "file.py:name" for it. It
            gets a list of NumPy arrays for each client, and gives their private mean as one such
            list. It may be a class whose objects are such functions, and each run then gets a new
            object. By default the simulator's own rounds are attacked.
        clip_norm: S, the norm to which it claims to clip.
        noise_multiplier: σ, the claimed standard deviation of the noise on the sum, over S.
        delta: The δ of the claimed and the audited ε.
        trials: The number of outputs to draw for each of the two inputs. By default it is 1,500,000
            for the simulator, 40,000 for your function, and at most 200,000 for an `algorithm`. For
            whole runs it is 20,000, or 2,000 for your mechanism. Each further family of probes gets
            a share of it.
        seed: Fixes the simulator's draws.
        algorithm: An algorithm for the simulator to run, in place of `mechanism`: an `Algorithm`,
            "file.py:name", a dict of options of [protocol], or the path of a config that has them.
        rounds: T, to audit whole runs of that length in place of one release.
        clients: N, against which a run's sampler is tested.
        cohort_size: P, likewise.
        correlation: What a whole run claims of its noise and its participation: `noise`, `bands`,
            `noise_coefficients`, `buffers`, `min_separation` and `max_participations`.

    Returns:
        The claimed ε, the ε that the attacks prove, and whether the claim was `violated`.
    """
    if unknown := correlation.keys() - Correlation.model_fields.keys():
        known = ", ".join(Correlation.model_fields)
        raise InputError(f"audit has no setting {min(unknown)}. A run's are {known}.")
    if algorithm is not None and mechanism is not None:
        raise InputError("an algorithm runs on the simulator. Give it or mechanism, not both.")
    options = Options() if algorithm is None else _options(algorithm)
    of_run = {"rounds": rounds, "cohort_size": cohort_size, **correlation}
    of_run = {key: value for key, value in of_run.items() if value is not None}
    if rounds is None and (of_run or clients or options.correlated or options.limited):
        what = min(of_run, default="clients" if clients else "that algorithm's noise")
        raise InputError(f"{what} is about a whole run. Give its rounds too.")
    claim = {"clip_norm": clip_norm, "noise_multiplier": noise_multiplier, "delta": delta}
    protocol = protocol_of(**claim | of_run)
    if not protocol.sigma:
        raise InputError("noise_multiplier is 0, which is not private: there is no claim to test.")
    if trials is not None and not _TRIALS[0] <= trials <= _TRIALS[1]:
        raise InputError(f"trials is {trials}. Give from {_TRIALS[0]:,} to {_TRIALS[1]:,}.")
    require_seed(seed)
    if protocol.rounds > _MOST_ROUNDS:
        raise InputError(f"an audit is of up to {_MOST_ROUNDS} rounds. Audit a shorter run.")
    if clients is not None:
        require_clients(clients)
        protocol.require_clients(clients)

    from fedbound.checks.privacy.audit import foreign
    from fedbound.checks.privacy.audit.release import audit_release
    from fedbound.checks.privacy.audit.run import audit_run, claim_of

    if mechanism is not None:
        given = {key: getattr(protocol, key) for key in of_run} | {"clients": clients}
        named = dict.fromkeys(["rounds", "cohort_size", *Correlation.model_fields]) | claim | given
        loaded = load_callable(mechanism) if isinstance(mechanism, str) else mechanism
        start = foreign.constructor(loaded, named)
        if rounds is not None:
            stated = claim_of(protocol, clients if cohort_size else None)
            run = foreign.foreign_run(start, protocol.clip_norm)
            return audit_run(run, stated, int(trials or 2000))
        targets, usual = [foreign.foreign_target(start(), protocol.clip_norm)], 40_000
        further = foreign.foreign_families(targets[0])
    elif rounds is not None:
        from fedbound.checks.privacy.audit.simulated_run import simulated_run

        chosen = {key: getattr(options, key) for key in options.in_effect()}
        chosen["algorithm_options"] = options.algorithm_options
        chosen.setdefault("count_noise", protocol.sigma)  # P/20 is for far larger cohorts
        whole = protocol_of(**chosen | claim | of_run)
        return audit_run(*simulated_run(whole, clients, seed), int(trials or 20_000))
    elif algorithm is not None:
        from fedbound.checks.privacy.audit.algorithm import Audited

        audited = Audited(options, protocol, seed)
        sizes = audited.noise_multiplier, protocol.delta, int(trials or audited.usual_trials)
        return audit_release(audited.targets, *sizes, audited.families, "add or remove one client")
    else:
        from fedbound.checks.privacy.audit.simulated import simulator_families, simulator_targets

        targets, usual = simulator_targets(protocol.clip_norm, protocol.sigma, seed), 1_500_000
        further = simulator_families(protocol.clip_norm, protocol.sigma, seed)
    return audit_release(targets, protocol.sigma, protocol.delta, int(trials or usual), further)


def _options(algorithm: AnyAlgorithm) -> Options:
    if isinstance(algorithm, str | Path) and Path(algorithm).suffix.lower() == ".toml":
        algorithm = read_config(Path(algorithm)).protocol.options()
    return subject_of(algorithm).options
