"""An accounted run, which joins the layers."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from torch import Tensor

from fedbound._progress import bar
from fedbound.analysis.diagnosis import overlay
from fedbound.checks.privacy.plan import AccountedRun, settled
from fedbound.sim.algorithm.problem import Problem
from fedbound.sim.config.assemble import own_algorithm
from fedbound.sim.config.file import read_config
from fedbound.sim.config.recipe import as_chosen_before, in_words
from fedbound.sim.config.run import Config
from fedbound.sim.files.lock import locked, require_unused
from fedbound.sim.measure.pace import paced
from fedbound.sim.measure.user import (
    extra_quantities,
    load_quantities,
    require_measurable,
    with_code_loaded,
)
from fedbound.sim.store.coverage import delta_warning
from fedbound.sim.store.event_file import overlay_file
from fedbound.sim.store.journal import Accounting
from fedbound.sim.store.recorder import record_run
from fedbound.sim.store.resume import earlier_run
from fedbound.sim.store.trained import write_model

_WARNING = "Warning: "
_NOTICEABLE_WORK = 10**8


def simulate(
    config: Config,
    problem: Problem,
    folder: Path,
    progress: bool,
    resume: bool = False,
    tells_choice: bool = False,
) -> Tensor:
    """An accounted run into `folder`, or with `resume` the rest of the one that is there.

    `tells_choice` prints the settings that were chosen, even without `progress`.
    Returns the final models. Raises FolderBusy, Diverged or another InputError.
    """
    earlier, started = None, resume and (folder / "summary.json").exists()
    if started and config.protocol.open_keys and (folder / "config.toml").exists():
        config = as_chosen_before(config, read_config(folder / "config.toml"))
    given, config = config.protocol, settled(with_code_loaded(config), problem)
    asked, choice = given.rounds, in_words(given, config.protocol)
    problem.notes = [*problem.notes, *choice]
    with ExitStack() as held:
        if started:
            held.enter_context(locked(folder))
            earlier = earlier_run(folder, config, problem)
            if earlier and earlier.finished:
                if not overlay_file(folder).exists():
                    overlay.write_overlay(folder)
                write_model(folder, config, problem, earlier.state.x)
                return earlier.state.x
        chosen = earlier.config if earlier else paced(config, problem)
        plan = AccountedRun(chosen, problem, earlier.secret if earlier else None)
        extra = extra_quantities(plan.run, load_quantities(config.quantities))
        require_measurable(plan.run, extra)
        if not started:  # only now, so that bad input leaves no folder
            held.enter_context(locked(folder))
            require_unused(folder)
        done, rounds = earlier.state.rounds_done if earlier else 0, config.protocol.rounds
        if progress:
            span = [f"Resuming after {done:,} of {rounds:,} rounds."] if done else []
            span += [f"max_epsilon pays for {rounds:,} of {asked:,} rounds."] * (rounds < asked)
            protocol = plan.config.protocol
            weak = delta_warning(protocol.delta, problem.stated_clients) if protocol.sigma else ()
            void = [f"Not private: {plan.not_private}."] if plan.not_private else []
            for line in (
                *problem.notes,
                *_cost_notice(config, chosen.measure_every, problem),
                *void,
                *weak,
                *span,
            ):
                print(line, file=sys.stderr)
        else:
            for line in choice if tells_choice else ():
                print(line, file=sys.stderr)
            for note in filter(lambda note: note.startswith(_WARNING), problem.notes):
                warnings.warn(note.removeprefix(_WARNING), stacklevel=3)
        accounting = Accounting(
            epsilons=plan.guarantee.epsilons.tolist(),
            accountant=plan.guarantee.accountant,
            adjacency=plan.guarantee.adjacency,
            target_epsilon=earlier.target_epsilon if earlier else plan.target_epsilon,
            not_private=plan.not_private,
            statistics_epsilon=plan.statistics_epsilon,
        )
        with bar("Simulating rounds", rounds, progress, done) as shown:
            final = record_run(plan.config, plan.run, extra, folder, accounting, shown, earlier)
        overlay.write_overlay(folder)
        write_model(folder, config, problem, final)
        return final


def _cost_notice(config: Config, every: int, problem: Problem) -> Iterator[str]:
    if (of_user := own_algorithm(config.protocol)) and of_user.looped:
        yield (
            "Your algorithm's rules run one client at a time, since torch.vmap cannot run them. "
            "For speed, use torch.where in place of `if`, and no NumPy."
        )
    passes = (1 + problem.stochastic) * problem.clients / config.protocol.cohort_size
    work = problem.clients * problem.gradient_cost * config.protocol.local_steps
    if every != config.measure_every:
        when = f"One round in {every:,}" if every else "No round"
        yield (
            f"{when} measures every client, since that takes training them all. Set "
            "measure_every = 1 for every round, as `check` needs for the convergence theorems."
        )
    elif every and passes > every and work > _NOTICEABLE_WORK:
        yield (
            f"A measured round trains every client, and takes at least {passes:.0f} times as long "
            "as a plain one. Raise measure_every, or set it to 0, for a faster run."
        )
