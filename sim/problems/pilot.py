"""A pilot's users, split into folds, each standing for a much larger population."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedbound.sim.algorithm.draws import Purpose, generator
from fedbound.sim.config.run import Config, Model
from fedbound.sim.data.dealing import spare_by_user
from fedbound.sim.data.federation import Federation, load_federation
from fedbound.sim.data.preprocessing import Statistics
from fedbound.sim.data.source import Integers
from fedbound.sim.errors import InputError
from fedbound.sim.models.learner import Learner
from fedbound.sim.problems.build import build_problem
from fedbound.sim.problems.scaling import may_scale, statistics_for

FOLDS = 5
_FEWEST_USERS = 2 * FOLDS
_MOST_SIMULATED = 10**6  # clients: with more, a cohort is as good as drawn with replacement


class Fold(NamedTuple):
    """Two populations with the same held-out rows, and the same private statistics."""

    most: Learner  # drawn from all the other folds
    few: Learner  # from one of them
    owners: Integers  # of the held-out rows


class Pilot:
    def __init__(self, config: Config, users: int):
        """`config` names the pilot's data, and `users` is the size of the full data."""
        assert config.data is not None
        spec = config.data
        whole = spec.model_copy(update={"test_fraction": 0, "validation_fraction": 0})
        data = load_federation(whole, config.seed, model=config.model or Model())
        self.data = data = data.with_classes(data.class_names) if data.class_names else data
        if (size := len(data.counts)) < _FEWEST_USERS:
            raise InputError(f"the pilot has {size} users. Give at least {_FEWEST_USERS}.")
        self.has_test_split = len(data.test_labels) > 0
        self._shares = 0 if self.has_test_split else spec.test_fraction, spec.validation_fraction
        self._by_rows, self._seed = spec.hold_out == "rows", config.seed
        left = 1 if self._by_rows else (1 - self._shares[0]) * (1 - self._shares[1])
        self.clients = max(1, round(users * left))  # N
        # The full run's test rows, for each that is scored here. 0 if it has no others.
        self.test_size = self._shares[0] * users / size
        self._owners = data.owners
        self._order = generator(config.seed, 0, Purpose.POPULATION).permutation(size)

    def folds(self, config: Config) -> Iterator[Fold]:
        """The budget in `config` sets the statistics' noise."""
        data, parts = self.data, np.array_split(self._order, FOLDS)
        # Held-out rows come only from users with one to spare.
        spare = data.counts > (self._by_rows and data.named_clients)
        spare |= not all(spare[part].any() for part in parts)
        for k, part in enumerate(parts):
            others = np.concatenate(parts[k + 1 :] + parts[:k])[: self.clients]
            kept, held = self._training_rows(k), np.isin(self._owners, part[spare[part]])
            tested, owners = data, np.arange(len(data.test_labels))
            if not self.has_test_split:
                rows = data.features[held], data.labels[held]
                tested = replace(data, test_features=rows[0], test_labels=rows[1])
                owners = self._owners[held]
            of_fold = config.model_copy(update={"seed": (config.seed + k) % 2**63})
            statistics = self._statistics(of_fold, kept, others)
            most, few = (
                self._population(of_fold, self._of(tested, kept, users), statistics)
                for users in (others, others[: len(part)])
            )
            yield Fold(most, few, owners)

    def _training_rows(self, fold: int) -> Integers:
        """As many of each user's as the full run would train on."""
        rows, rng = np.arange(len(self._owners)), generator(self._seed, fold, Purpose.TEST_ROWS)
        for share in self._shares if self._by_rows else ():
            keys = rng.integers(2**64, size=len(self.data.counts), dtype=np.uint64)
            rows = np.delete(rows, spare_by_user(self._owners[rows], share, keys))
        return rows

    def _of(self, data: Federation, kept: Integers, users: Integers) -> Federation:
        """With just these users, who may repeat."""
        counts = np.bincount(self._owners[kept])
        firsts, sizes = (counts.cumsum() - counts)[users], counts[users]
        rows = kept[np.arange(sizes.sum()) + (firsts - (sizes.cumsum() - sizes)).repeat(sizes)]
        features, labels = self.data.features[rows], self.data.labels[rows]
        return replace(data, features=features, labels=labels, counts=sizes)

    def _statistics(self, config: Config, kept: Integers, users: Integers) -> Statistics | None:
        assert config.data is not None
        if not may_scale(config, self.data) and config.data.missing != "impute":
            return None
        # The noise is scaled down to these users, which is as if each were repeated.
        return statistics_for(config, self._of(self.data, kept, users), self.clients)

    def _population(self, config: Config, data: Federation, given: Statistics | None) -> Learner:
        problem = build_problem(config, data=data, statistics=given)
        assert isinstance(problem, Learner)
        protocol = config.protocol  # whose turns need room, also for a cohort that is doubled
        laps = protocol.participations(protocol.rounds) or 1
        cohorts = max(16, 2 * protocol.separation, 2 * -(-protocol.rounds // laps))
        problem.repeat_clients(
            min(self.clients, max(_MOST_SIMULATED, cohorts * protocol.cohort_size))
        )
        return problem
