"""The survey of a private run: what it asks, in which order, and at what cost."""

import math

import numpy as np

from fedbound.sim.algorithm.draws import Purpose
from fedbound.sim.algorithm.secret import Secret
from fedbound.sim.compute.progress import part
from fedbound.sim.config.data import Data
from fedbound.sim.config.declarations import undeclared
from fedbound.sim.config.given import in_memory
from fedbound.sim.config.protocol import Protocol
from fedbound.sim.config.run import Config, Model
from fedbound.sim.data import budget
from fedbound.sim.data.curator import Curator, noisy_count
from fedbound.sim.data.images import holds_images
from fedbound.sim.data.labels import Flat, stated_task
from fedbound.sim.data.names import tidy
from fedbound.sim.data.preprocessing import Feature
from fedbound.sim.data.source import Integers, Source
from fedbound.sim.data.survey.columns import ColumnSurvey, holds_plain_numbers, image_feature
from fedbound.sim.data.survey.findings import Survey
from fedbound.sim.data.survey.labels import select_classes, vote_on_task
from fedbound.sim.data.survey.poll import Poll
from fedbound.sim.data.survey.ranges import decide_on_scaling
from fedbound.sim.data.tables.column import Column
from fedbound.sim.data.tables.layout import flags_gaps
from fedbound.sim.data.tables.numerals import usual_mark
from fedbound.sim.errors import Undeclared

# The steps in their order, each with its weight in the budget.
_WEIGHTS = {
    "colour": 1,
    "types": 2,
    "counters": 1,
    "categories": 5,
    "rare": 1,
    "task": 1,
    "classes": 3,
    "statistics": 14,
}
_ROWS_WEIGHT = 0.3  # of a first step, which is taken only beside others
# Users for each unit of σ·√columns, beyond which more gain little: by the most demanding step.
_AMPLE = {"statistics": 700, "classes": 400, "categories": 400, "": 40}
_STRAINED = 7  # with this many times fewer, the survey takes more than its usual share
_HOPELESS = 12  # users for each unit of σ, below which no vote or selection could be clear
_FOR_RARE = 500  # users for each unit of σ, below which nothing could be learnt about rare values
_STEP_SHARE = 0.5  # for the time left: what each of the two long steps takes of the rest
_FIXED_MARGIN = 4  # scales of the count's noise, by which N is understated for fixed-size cohorts


def take_survey(
    config: Config, source: Source, labels: Flat, owners: Integers, notes: list[str]
) -> Survey:
    """Release the number of users, and all else that the config leaves to the rows.

    `owners` has the user of each training row, numbered from 0. If the users are too few to tell
    something, this raises Undeclared with the lines to declare, and nothing has been released.
    """
    assert config.data is not None
    spec, model, protocol = config.data, config.model or Model(), config.protocol
    protocol.require_clients(exact := int(owners.max()) + 1, "protocol.")
    rng = Secret().generator(0, Purpose.STATISTICS)  # its key is dropped
    users, count_epsilon = spec.clients, 0.0
    if users is None:
        count_epsilon = budget.count_epsilon(protocol)
        users = max(noisy_count(exact, count_epsilon, rng), protocol.cohort_size, 1)
    clients = _training(users, count_epsilon, spec, protocol, source.has_test_split)

    columns = source.features if isinstance(source.features, list) else []
    columns[:] = [column.trimmed() for column in columns]
    given, label = labels.cells, None
    if columns and labels.per_row == 1 and stated_task(given, spec, model) != "classification":
        label = Column(given.name, given.values, given.where, converted=given.converted).trimmed()
    steps = _steps(config, source, label, labels, owners)
    sigma = _noise(config, steps, users, clients, source)
    if sigma and not _asks_for_statistics(spec) and users < budget.SCARCE * sigma:
        steps.pop("statistics", None)  # even one column could not be scaled
    if not sigma or users < _FOR_RARE * sigma:
        steps.pop("rare", None)
    curator = Curator(sigma, rng) if sigma else None
    selections = len(steps.keys() & {"categories", "classes"}) * bool(sigma)
    delta = budget.SELECTION_SHARE * protocol.for_clients(clients).delta * bool(selections)
    asks_for_rows = "clip_norm" in protocol.open_keys and not model.is_own
    steps = ({"rows": _ROWS_WEIGHT} if asks_for_rows else {}) | steps
    poll = Poll(owners, users, curator, steps, delta / max(selections, 1))
    update_scale = 1.0
    if curator and asks_for_rows:  # each user adds at most 1
        exact_sum = np.sum(np.bincount(owners) ** -0.5, keepdims=True)
        update_scale = curator.release(exact_sum, 1, poll.share("rows"))[0].item() / users

    features, label_decimal = _ask_of_columns(
        poll, steps, columns, label, spec, model, given.separator, notes
    )
    task, classes = stated_task(given, spec, model), [*map(tidy, spec.classes or ())]
    regression = task == "regression" if task else vote_on_task(poll, labels, model.kind == "auto")
    may_scale = budget.may_scale(spec, model, source.is_raw(regression))
    if not (may_scale or spec.missing == "impute"):
        steps.pop("statistics", None)  # which leaves its share to the classes
    if not (regression or classes):
        classes = select_classes(poll, labels, model.is_own)
    left = 1 - (curator.spent if curator else 0)
    scales = False
    if may_scale:
        scaled_label = labels if regression and model.loss is None else None
        sigma_left = sigma / math.sqrt(left) if sigma and "statistics" in steps else math.inf
        scales = decide_on_scaling(poll, source, features, scaled_label, spec, sigma_left, clients)
    if poll.unclear:
        raise _too_few(poll, spec)
    return Survey.model_validate(
        {
            "users": users,
            "clients": clients,
            "count_epsilon": count_epsilon,
            "noise_multiplier": sigma,
            "statistics_share": max(left, 0),
            "selection_delta": delta,
            "columns": features,
            "classes": classes,
            "label_decimal": label_decimal,
            "scales": scales,
            "update_scale": update_scale,
        }
    )


def _training(users: int, epsilon: float, spec: Data, protocol: Protocol, has_split: bool) -> int:
    """N for the sampler and the accountant: the users who are expected not to be held out."""
    if protocol.sampling == "fixed" and epsilon:  # so that a cohort is hardly ever short
        users -= round(_FIXED_MARGIN / epsilon)
    left = (1 - spec.test_fraction * (not has_split)) * (1 - spec.validation_fraction)
    return max(protocol.cohort_size, 1, round(users * (left if spec.hold_out == "users" else 1)))


def _is_flat_table(columns: list[Column]) -> bool:
    return bool(columns) and not holds_images(columns[0].cells)


def _steps(
    config: Config, source: Source, label: Column | None, labels: Flat, owners: Integers
) -> dict[str, float]:
    """The steps that the config may need, with their weights."""
    assert config.data is not None
    columns = source.features if isinstance(source.features, list) else []
    spec, model, flat = config.data, config.model or Model(), _is_flat_table(columns)
    task, untyped = (
        stated_task(labels.cells, spec, model),
        [c for c in columns if not (c.is_category or c.known)],
    )
    types = flat and bool(untyped or label)
    if types and spec.feature_columns:  # these are numbers, unless several users say otherwise
        mark = None if spec.decimal else usual_mark(labels.cells.separator)
        plain = [holds_plain_numbers(column, owners, mark) for column in untyped]
        types = not all(plain) or (label is not None and not spec.decimal)
    may_scale = budget.may_scale(spec, model, bool(source.tasks_to_scale))
    selects = any((types or c.is_category) and not (c.declared or c.known) for c in columns)
    wanted = {
        "colour": bool(columns) and not flat and not spec.image_channels,
        "types": types,
        "counters": types and not spec.feature_columns,
        "categories": flat and selects,
        "rare": flat and selects,
        "task": task is None,
        "classes": task != "regression" and not spec.classes,
        "statistics": may_scale or spec.missing == "impute",
    }
    return {step: weight for step, weight in _WEIGHTS.items() if wanted[step]}


def _noise(
    config: Config, steps: dict[str, float], users: int, clients: int, source: Source
) -> float | None:
    """The noise multiplier of all the steps together, or None if none of them is worth taking."""
    assert config.data is not None
    spec, rows = config.data, source.features
    if not steps or spec.statistics_noise is not None:
        return spec.statistics_noise if steps else None
    if isinstance(rows, list):
        width = len(rows)
    else:  # only the statistics ask about an array's columns
        width = math.prod(rows.shape[1:]) if "statistics" in steps else 1
    ample = _AMPLE[next(step for step in _AMPLE if step in steps or not step)]
    bearable = users / (ample * math.sqrt(width))
    if in_memory((config.model or Model()).kind) and steps.keys() <= {"task", "classes"}:
        # A module fixes its outputs, so only unusual labels need to show through the noise.
        bearable = users / _AMPLE[""]
        sigma = budget.usual_noise(config.protocol, clients, bearable)
    else:
        sigma = budget.usual_noise(config.protocol, clients, bearable, _STRAINED * bearable)
    return sigma if _asks_for_statistics(spec) or users >= _HOPELESS * sigma else None


def _asks_for_statistics(spec: Data) -> bool:
    return spec.scale == "private" or spec.missing == "impute" or bool(spec.bounds)


def _ask_of_columns(
    poll: Poll,
    steps: dict[str, float],
    columns: list[Column],
    label: Column | None,
    spec: Data,
    model: Model,
    separator: str,
    notes: list[str],
) -> tuple[list[Feature], str | None]:
    """How to read each column that is a feature, and the decimal mark of a label in text."""
    if not _is_flat_table(columns):
        return [column.known or image_feature(poll, column) for column in columns], None
    survey = ColumnSurvey(poll, columns, spec, notes)
    mark = None
    if "types" in steps:
        with part(_STEP_SHARE):
            mark = survey.vote_on_types(label, separator, flags_gaps(spec, model))
    if "counters" in steps:
        survey.vote_on_counters()
    with part(_STEP_SHARE):
        survey.select_values()
    if "rare" in steps:
        survey.count_rare_values()
    return survey.features(), mark


def _too_few(poll: Poll, spec: Data) -> Undeclared:
    keys = dict(poll.suggested)
    model = {"task": keys.pop("task")} if "task" in keys else {}
    unclear = list(dict.fromkeys(poll.unclear))
    *others, last = unclear[:6] + [f"{len(unclear) - 6:,} more"] * (len(unclear) > 6)
    what = f"{', '.join(others)} and " * bool(others) + last
    return undeclared(
        f"{spec.source}: {poll.users:,} users are too few to find {what} privately at this ε. "
        f"Nothing was spent. {poll.advice}Allow a larger ε, or declare what is public knowledge, "
        "since it will be published as it stands. Going by the rows, that would be:",
        data=keys,
        model=model,
    )
