"""A user's own aggregation, a function or a class, as a source of outputs."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from fedbound.checks.judging.evidence import Array
from fedbound.checks.privacy.audit import probes
from fedbound.checks.privacy.audit.attack import Refusal, Sampler
from fedbound.checks.privacy.audit.family import Family, Target
from fedbound.checks.privacy.audit.probes import Probe, Shapes
from fedbound.checks.privacy.audit.run import RunTarget
from fedbound.checks.privacy.audit.support import SupportAttack
from fedbound.sim.errors import failure

Aggregate = Callable[[list[list[Array]], list[int]], Sequence[Any]]


def foreign_target(aggregate: Aggregate, clip_norm: float) -> Target:
    return Target(partial(_sampler, lambda: aggregate, clip_norm))


def foreign_families(target: Target) -> list[Family]:
    """Ordered by what they can leave behind in a function that keeps state.

    The remainder of a very long update would drown every later one, other shapes may not fit what
    is kept, and a NaN may stay for good.
    """
    wide_entry = partial(probes.one_entry, shapes=probes.WIDE)
    return [
        Family("carried over", probes.carried_over, [target], 1 / 16, before_plain=True),
        Family("consecutive", probes.consecutive, [target], 1 / 25),
        Family("one entry", probes.one_entry, [target], 1 / 3, SupportAttack),
        Family("large tensors", probes.wide, [target], 1 / 12, SupportAttack),
        Family("one entry of large tensors", wide_entry, [target], 1 / 25, SupportAttack),
        Family("non-finite", probes.non_finite, [target], 1 / 40),
    ]


def constructor(mechanism: Any, claim: Mapping[str, Any]) -> Callable[[], Any]:
    """Return what starts a run of a user's mechanism.

    A class is called anew, with those parts of the claim that it has parameters for. So is a
    function that has no other parameters. Anything else serves every run as it is.
    """
    wanted = inspect.signature(mechanism).parameters
    if not (inspect.isclass(mechanism) or wanted.keys() <= claim.keys()):
        return lambda: mechanism
    given = {key: value for key, value in claim.items() if key in wanted and value is not None}
    advice = f"It is given those of {', '.join(claim)} that it names and that the audit has."

    def start() -> Any:
        with _refusing(mechanism.__init__ if inspect.isclass(mechanism) else mechanism, advice):
            return mechanism(**given)

    return start


def foreign_run(start: Callable[[], Any], clip_norm: float) -> RunTarget:
    """Return a user's mechanism as a target of the audit of a whole run."""
    example = start()

    def plain(client: Any) -> Any:
        """A tensor of one number would be another client each time."""
        return client.item() if hasattr(client, "item") else client

    def cohorts() -> list[list[Any]]:
        with _refusing(example.cohorts, "cohorts() must give each round's list of clients."):
            return [[*map(plain, cohort)] for cohort in start().cohorts()]

    return RunTarget(
        sampler=partial(_sampler, start, clip_norm),
        resumes=hasattr(example, "state_dict") and hasattr(example, "load_state_dict"),
        cohorts=cohorts if hasattr(example, "cohorts") else None,
    )


def _sampler(
    start: Callable[[], Any], clip_norm: float, probe: Probe, resumed_at: int | None = None
) -> Sampler:
    """Each call gets its own copy of the inputs, since code often clips in place."""

    def tensors(update: Array) -> list[Array]:
        parts = np.split(clip_norm * update, np.cumsum(probe.sizes)[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, probe.shapes, strict=True)]

    calls = [([tensors(update) for update in updates], counts) for updates, counts in probe.calls]
    example = start()
    name = getattr(example, "__name__", type(example).__name__)
    advice = (
        f"{name}(updates, example_counts) must accept a list of arrays for each client, all-zero "
        "ones too."
    )

    def sample(trials: int) -> Array:
        outputs = np.empty((trials, len(calls), sum(probe.sizes)))
        with np.errstate(all="ignore"), _refusing(example, advice):
            for trial in outputs:
                aggregate = start()
                for t, (clients, example_counts) in enumerate(calls):
                    if t == resumed_at:
                        state, aggregate = deepcopy(aggregate.state_dict()), start()
                        aggregate.load_state_dict(state)
                    copies = [[tensor.copy() for tensor in client] for client in clients]
                    _flatten(aggregate(copies, list(example_counts)), probe.shapes, trial[t], name)
            return outputs.reshape(trials, -1) / clip_norm

    return sample


@contextmanager
def _refusing(code: Any, advice: str) -> Iterator[None]:
    """Run a user's code. What it prints goes to standard error, and what it raises is a Refusal."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Refusal:
        raise
    except (Exception, SystemExit) as error:
        function = code if hasattr(code, "__code__") else type(code).__call__
        raise Refusal(failure(error, function), advice) from error


def _flatten(mean: Any, shapes: Shapes, output: Array, name: str) -> None:
    try:
        tensors = [np.asarray(tensor, dtype=np.float64) for tensor in mean]
    except (TypeError, ValueError, RuntimeError):
        tensors = []
    if tuple(tensor.shape for tensor in tensors) != shapes:
        found = [t.shape for t in tensors] if tensors else type(mean).__name__
        raise Refusal(
            f"{name} returned {found}",
            "It should return a list of arrays shaped like one client's update: "
            f"here {list(shapes)}.",
        )
    np.concatenate(tensors, axis=None, out=output)
