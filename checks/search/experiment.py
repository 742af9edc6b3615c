"""Evidence about a small separable instance, from the real engine."""

from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from dataclasses import asdict
from functools import cache, cached_property

import numpy as np
import torch

from fedbound.checks.judging.evidence import Array, Evidence, setting_of
from fedbound.checks.judging.sides import OutOfScope
from fedbound.checks.judging.statistics import FEWEST_DRAWS_TO_REFUTE
from fedbound.sim.algorithm.draws import Draws, RandomDraws
from fedbound.sim.algorithm.enumeration import EnumeratedDraws, count_paths
from fedbound.sim.algorithm.method import Method
from fedbound.sim.config.assemble import method_of, name_of
from fedbound.sim.config.protocol import Protocol
from fedbound.sim.config.run import Config
from fedbound.sim.errors import InputError
from fedbound.sim.measure.catalogue import QUANTITIES, VECTORS
from fedbound.sim.measure.meter import Record, simulate
from fedbound.sim.measure.own import extra_quantities
from fedbound.sim.measure.quantity import Detail, Quantity
from fedbound.sim.problems.binding import bind, smallest_kept_share
from fedbound.sim.problems.separable import Separable

# Work is counted in gradient entries: replicates × rounds × clients × steps × d.
_SAMPLING_WORK = 2**14
_ENUMERATION_WORK = 2**15
_PATHS = 8
_DECLARED = QUANTITIES | VECTORS


class Experiment:
    """One config's problem, on which any number of independent measurements can be made."""

    def __init__(self, config: Config):
        assert config.objective is not None
        dtype = getattr(torch, config.dtype)
        self.problem = Separable(config.objective, config.seed, dtype, torch.device("cpu"))
        self._constants = asdict(self.problem.constants())
        self.opposed = cache(self._opposed)  # shared with its variations
        self._adopt(config)

    def varied(self, protocol: Protocol, seed: int) -> "Experiment":
        """The same problem under another protocol, with other draws."""
        other = copy(self)
        other._adopt(self.config.model_copy(update={"protocol": protocol, "seed": seed}))
        return other

    def _adopt(self, config: Config) -> None:
        protocol, d = config.protocol, len(self.problem.start)
        kept_share = smallest_kept_share(self.problem, protocol.sparsity)
        self.config = config
        self.setting = setting_of(
            config, config.clients, d, kept_share, self._constants, name_of(protocol)
        )
        vars(self).pop("method", None)
        self._work = protocol.rounds * config.clients * protocol.local_steps * d

    @cached_property
    def method(self) -> Method:
        try:
            return method_of(self.config.protocol)
        except InputError as error:  # as when this σ leaves nothing for one of the messages
            raise OutOfScope(str(error)) from None

    def measure(
        self,
        detail: Detail,
        *,
        expectation: bool,
        noisy: bool,
        seed: int,
        effort: int = 1,
        own: Iterable[Quantity] = (),
    ) -> Evidence:
        """Run the protocol. `noisy` says that the privacy noise matters, and must be sampled."""
        noisy = noisy and self.method.noised
        if expectation:
            passes = 3 if Detail.POPULATION in detail else 1
            draws = self._for_means(noisy, seed, effort, _SAMPLING_WORK // (passes * self._work))
        else:
            draws = self._for_paths(noisy, seed)
        run = bind(self.config, draws)
        extra = extra_quantities(run, own)
        declared = _DECLARED | extra if extra else _DECLARED
        with torch.inference_mode(self.config.engine != "loop"):
            records = list(simulate(run, lambda _: detail, extra=extra))
        values = _Values(records, declared)
        listed = draws if isinstance(draws, EnumeratedDraws) else None
        return Evidence(
            setting=self.setting,
            values=values,
            declared=declared,
            noised=self.method.noised,
            present=values.present,
            measured_rounds=np.ones(len(records), dtype=bool),
            weights=listed.weights if listed else np.ones(draws.replicates),
            blocks=listed.blocks if listed else draws.replicates,
            enumerated=listed is not None,
            dtype=self.config.dtype,
        )

    def _opposed(self) -> bool:
        """Whether two clients' gradients at the start point against each other."""
        x, clients = self.problem.start[None], np.arange(self.problem.clients)[None]
        gradients = self.problem.local(x, clients, None).gradient(torch.zeros_like(x), 0)[0]
        return bool((gradients @ gradients.T < 0).any())

    def _for_means(self, noisy: bool, seed: int, effort: int, affordable: int) -> Draws:
        """Every outcome if there are few, with only the Gaussian noise sampled; else a sample."""
        problem, method = self.problem, self.method
        paths = count_paths(problem, method)
        blocks = max(FEWEST_DRAWS_TO_REFUTE, affordable // paths) if noisy else 1
        if paths == 1 or paths * blocks * self._work <= _ENUMERATION_WORK:
            return EnumeratedDraws(problem, method, seed, blocks * effort if noisy else 1)
        replicates = max(FEWEST_DRAWS_TO_REFUTE, affordable)
        return RandomDraws(problem, method, seed, replicates * effort)

    def _for_paths(self, noisy: bool, seed: int) -> Draws:
        problem, method = self.problem, self.method
        if not noisy and count_paths(problem, method) <= 8 * _PATHS:
            return EnumeratedDraws(problem, method, seed, 1)
        return RandomDraws(problem, method, seed, _PATHS)


class _Values(Mapping[str, Array]):
    """The records as evidence arrays, each built when a claim first reads it."""

    def __init__(self, records: list[Record], declared: Mapping[str, Quantity]):
        self._records, self._declared = records, declared
        self._built: dict[str, Array] = {}

    @cached_property
    def present(self) -> np.ndarray:
        return self._stack([record.cohort.present for record in self._records], True) == 1

    def __getitem__(self, name: str) -> Array:
        if name not in self._built:
            by_client, rounds = self._declared[name].by_client, self._records
            array = self._stack([r.measured[name].numpy() for r in rounds], by_client)
            if self._declared[name].vector:
                entries = rounds[0].measured[name].shape[-1]
                array = np.moveaxis(array.reshape(*array.shape[:3], -1, entries), -1, 0)
            self._built[name] = np.where(self.present, array, np.nan) if by_client else array
        return self._built[name]

    def __contains__(self, name: object) -> bool:
        return name in self._records[0].measured

    def __iter__(self) -> Iterator[str]:
        return iter(self._records[0].measured)

    def __len__(self) -> int:
        return len(self._records[0].measured)

    @staticmethod
    def _stack(rounds: list[np.ndarray], by_client: bool) -> Array:
        """[replicate, round, client, step], padded where cohorts differ in width."""
        shaped = [v.reshape(len(v), v.shape[1] if by_client else 1, -1) for v in rounds]
        replicates, _, steps = shaped[0].shape
        array = np.full((replicates, len(shaped), max(v.shape[1] for v in shaped), steps), np.nan)
        for t, values in enumerate(shaped):
            array[:, t, : values.shape[1]] = values
        return array
