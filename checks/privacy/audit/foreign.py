"""A user's own aggregation function as a source of outputs."""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from fedbound.checks.judging.evidence import Array
from fedbound.checks.privacy.audit import probes
from fedbound.checks.privacy.audit.attack import Refusal, Sampler
from fedbound.checks.privacy.audit.family import Family, Target
from fedbound.checks.privacy.audit.probes import Probe, Shapes
from fedbound.checks.privacy.audit.support import SupportAttack
from fedbound.sim.errors import failure

Aggregate = Callable[[list[list[Array]], list[int]], Sequence[Any]]


def foreign_target(aggregate: Aggregate, clip_norm: float) -> Target:
    return Target(partial(_sampler, aggregate, clip_norm))


def foreign_families(target: Target) -> list[Family]:
    """Ordered by what they can leave behind in a function that keeps state.

    The remainder of a very long update would drown every later one, other shapes may not fit what
    is kept, and a NaN may stay for good.
    """
    return [
        Family(probes.carried_over, [target], 1 / 16, before_plain=True),
        Family(probes.consecutive, [target], 1 / 25),
        Family(probes.one_entry, [target], 1 / 3, SupportAttack),
        Family(probes.wide, [target], 1 / 12, SupportAttack),
        Family(partial(probes.one_entry, shapes=probes.WIDE), [target], 1 / 25, SupportAttack),
        Family(probes.non_finite, [target], 1 / 40),
    ]


def _sampler(aggregate: Aggregate, clip_norm: float, probe: Probe) -> Sampler:
    """Each call gets its own copy of the inputs, since code often clips in place."""

    def tensors(update: Array) -> list[Array]:
        parts = np.split(clip_norm * update, np.cumsum(probe.sizes)[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, probe.shapes, strict=True)]

    calls = [([tensors(update) for update in updates], counts) for updates, counts in probe.calls]
    name = getattr(aggregate, "__name__", "the mechanism")

    def sample(trials: int) -> Array:
        outputs = np.empty((trials * len(calls), sum(probe.sizes)))
        with redirect_stdout(sys.stderr), np.errstate(all="ignore"):
            for output, (clients, example_counts) in zip(outputs, cycle(calls)):
                copies = [[tensor.copy() for tensor in client] for client in clients]
                try:
                    mean = aggregate(copies, list(example_counts))
                except (Exception, SystemExit) as error:
                    raise Refusal(
                        failure(error, aggregate),
                        f"{name}(updates, example_counts) must accept a list of arrays for each "
                        "client, all-zero ones too.",
                    ) from error
                _flatten(mean, probe.shapes, output, name)
            return outputs.reshape(trials, -1) / clip_norm

    return sample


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
