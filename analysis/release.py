"""What may be published of a run: its first model, the guarantee, and a card that explains them."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from fedbound.analysis import wording
from fedbound.checks.privacy.total import total_of
from fedbound.sim.config.run import Config
from fedbound.sim.config.settings import config_as_run
from fedbound.sim.errors import InputError
from fedbound.sim.files.atomic import write_whole
from fedbound.sim.files.lock import new_folder
from fedbound.sim.files.stored_json import write_json
from fedbound.sim.store import coverage
from fedbound.sim.store.folder import Summary, read_summary
from fedbound.sim.store.trained import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    DESCRIPTION,
    WEIGHTS,
    StoredModel,
    read_model,
)

RELEASE_FORMAT = 1
GUARANTEE, CARD = "privacy.json", "README.md"
_MOST_LISTED = 30
_DECLARED = "the config, and the source's column names and storage types"
_ANEW = "and run it into a new folder"


class Together(BaseModel):
    """The guarantee of this run and of others on the same users."""

    runs: int
    epsilon: float
    delta: float
    accountant: str


class Released(BaseModel):
    """privacy.json. Every field follows from the config and from the run's noisy releases."""

    format: int = RELEASE_FORMAT
    epsilon: float
    delta: float
    unit: str
    adjacency: str
    accountant: str
    clients: int  # as declared, or as the noisy count gave it
    count_epsilon: float  # what that count cost; `epsilon` includes it
    rounds: int
    cohort_size: int
    sampling: str
    noise_multiplier: float
    participation: list[str] = []  # in words: correlated noise, and limits on participation
    statistics_noise: float | None
    statistics_epsilon: float | None  # what they would cost alone; `epsilon` includes them
    together: Together | None = None
    taken_as_public: list[str]  # none of it comes from the rows
    warnings: list[str]
    fedbound: str


def write_release(folder: Path, out: Path, also: Sequence[Path] = ()) -> Released:
    """Write the release. Its card states the total with the runs in `also`, if there are any."""
    summary = read_summary(folder)
    config = config_as_run(folder, summary.settings)
    _require_releasable(folder, config, summary)
    if not (folder / DESCRIPTION).exists():
        raise InputError(
            f"{folder} has no {DESCRIPTION} yet. Give its config to `fedbound run --resume`, which "
            "writes it and spends nothing."
        )
    model, weights = read_model(folder)
    if model.rounds != summary.rounds_done:
        raise InputError(f"{folder / DESCRIPTION} is of another round. Delete it, and --resume.")
    guarantee = _guarantee(config, summary)
    guarantee.together = _together([folder, *also]) if also else None
    files = {WEIGHTS: weights}
    if model.adapter:
        files = {
            ADAPTER_WEIGHTS: weights,
            ADAPTER_CONFIG: json.dumps(model.adapter, indent=2).encode(),
        }
    with new_folder(out, GUARANTEE, CARD, *files, DESCRIPTION):
        write_json(out / GUARANTEE, guarantee)
        write_whole(out / CARD, _card(model, guarantee, summary).encode())
        for name, content in files.items():
            write_whole(out / name, content)
        write_json(out / DESCRIPTION, model)
    return guarantee


def _require_releasable(folder: Path, config: Config, summary: Summary) -> None:
    cannot = f"{folder} cannot be released"
    if not config.on_own_data:
        raise InputError(
            f"{cannot}: a run on the digits or an objective is a simulation, with its noise from "
            f"a seed. Give the config your own data and no seed, {_ANEW}."
        )
    if summary.pooled or not (summary.secret_noise and config.secret):
        noise = "" if config.protocol.sigma else ", give target_epsilon for noise_multiplier = 0"
        raise InputError(
            f"{cannot}: its noise came from seed {config.seed}, so anyone can subtract it. Remove "
            f"seed from the config{noise}, {_ANEW}."
        )
    if summary.not_private or not config.protocol.sigma:
        why = summary.not_private or "it has no noise"
        cure = "Mend that" if summary.not_private else "Give target_epsilon for noise_multiplier"
        raise InputError(f"{cannot}: its ε is infinite, since {why}. {cure}, {_ANEW}.")
    if not summary.named_clients:
        raise InputError(
            f"{cannot}: its data does not name its users, so its ε protects nobody whose rows were "
            "dealt to several clients. Name each row's user in data.client_column, or in the array "
            "`client`. If each row is a different person, say so by a column that numbers the "
            'rows, such as frame["user"] = range(len(frame)) or client=np.arange(len(y)), and set '
            f'hold_out = "users". Then remove data.clients, {_ANEW}.'
        )
    if found := coverage.read_off(config, summary):
        raise InputError(
            f"{cannot}: its model would publish what was read from the rows with no noise "
            f"({found}). Run its config into a new folder, which finds those privately."
        )
    if summary.status == "diverged":
        raise InputError(f"{cannot}: it diverged. Lower the config's step sizes, {_ANEW}.")
    if summary.status != "complete" or summary.epsilon is None:
        raise InputError(f"{cannot}: it is unfinished. Continue it with `fedbound run --resume`.")


def _together(folders: list[Path]) -> Together:
    for folder in folders:
        if not (summary := read_summary(folder)).secret_noise or summary.epsilon is None:
            raise InputError(f"{folder} is a simulation or is not private, so no total holds.")
    total = total_of(folders)
    return Together(runs=len({folder.resolve() for folder in folders}), **total._asdict())


def _guarantee(config: Config, summary: Summary) -> Released:
    assert config.data is not None
    assert summary.epsilon is not None
    is_own = config.model is not None and config.model.is_own
    return Released(
        epsilon=summary.epsilon,
        delta=summary.delta,
        unit=coverage.unit(config, summary.named_clients),
        adjacency=summary.adjacency,
        accountant=summary.accountant,
        clients=coverage.stated_clients(summary),
        count_epsilon=summary.survey.count_epsilon if summary.survey else 0,
        rounds=summary.rounds_done,
        cohort_size=config.protocol.cohort_size,
        sampling=config.protocol.sampling,
        noise_multiplier=config.protocol.sigma,
        participation=list(coverage.participation(config.protocol)),
        statistics_noise=summary.statistics_noise,
        statistics_epsilon=summary.statistics_epsilon,
        taken_as_public=[_DECLARED, *["the starting model"] * is_own],
        warnings=list(coverage.delta_warning(summary.delta, coverage.stated_clients(summary))),
        fedbound=summary.versions["fedbound"],
    )


def _card(model: StoredModel, guarantee: Released, summary: Summary) -> str:
    g = guarantee
    task = "classifier" if model.classes else "regression"
    task = "language model" if model.text and model.text.language_model else task
    kind = "its author's own module" if model.kind == "own" else f"the kind `{model.kind}`"
    kind_of_cohorts = f"{g.sampling} " * (not g.participation)
    lines = [
        f"# A differentially private {task}",
        "",
        f"A model of {kind}, trained with fedbound {_escaped(g.fedbound)}.",
        "",
        *_usage(model),
        "",
        "## Privacy",
        "",
        f"{wording.guarantee(g.epsilon, g.delta, g.adjacency, g.accountant)}. It covers every "
        f"file here. The unit is {g.unit}.",
        "",
        f"- Training: {g.rounds:,} rounds, with {kind_of_cohorts}cohorts of {g.cohort_size:,} "
        f"and a noise multiplier of {g.noise_multiplier:g}.",
        *[f"- {line}" for line in (*g.participation, *coverage.before_the_rounds(summary))],
        f"- Declared by its author, and so public: {_escaped('; '.join(g.taken_as_public))}.",
        f"- {_other_runs(g)}",
        "- There are no measures of accuracy here, since they would not be private.",
        *[f"- {line}" for line in g.warnings],
    ]
    return "\n".join(lines) + "\n"


def _usage(model: StoredModel) -> list[str]:
    """Return the card's lines on how to load the model, what it takes and what it gives."""
    steps, text = model.preprocessing, model.text
    inputs = f"arrays with rows of shape {model.shape}"
    if steps.columns:
        inputs = f"a table with the columns {_listed([column.name for column in steps.columns])}"
    gaps = steps.fate_of_a_gap
    takes = f"{inputs}. A missing value {gaps}"
    gives = f"one of {_listed(model.classes)}" if model.classes else "a number"
    if text:
        takes = "a tokenizer's output, at any length"
        gives = f"{'the next' if text.causal else 'a'} token" if text.language_model else gives
        gives += " at each position" * text.per_token
    given = ", base" if model.adapter else ", module" * (model.kind == "own")
    lines = [
        "```python",
        "import fedbound",
        "",
        f'model = fedbound.load("this folder"{given})',
        "model.predict(rows)",
        "```",
        "",
        f"- It takes {takes}.",
        f"- It gives {gives}.",
    ]
    if hashed := [column.name for column in steps.columns if column.buckets]:
        lines.append(
            f"- Rare values of {_listed(hashed)} share hashed features. An unknown or misspelt "
            "value there is read as a rare one, with no warning."
        )
    if model.adapter:
        name = model.adapter.get("base_model_name_or_path")
        lines.append(
            f"- It is an adapter for {_listed([name]) if name else 'a base model'}, which is not "
            'here. `peft.PeftModel.from_pretrained(base, "this folder")` loads it too.'
        )
    return lines


def _other_runs(g: Released) -> str:
    if (total := g.together) is None:
        return "Other runs on the same data, and tuning on it, are not counted."
    spent = wording.guarantee(total.epsilon, total.delta, g.adjacency, total.accountant)
    return (
        f"Its author names {total.runs:,} runs on the same users, this one included. Their models "
        f"together have {spent}. A choice among them by scores on those users is not counted."
    )


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED:,} more" * (len(names) > _MOST_LISTED)
    return ", ".join(f"“{_escaped(name)}”" for name in names[:_MOST_LISTED]) + more


def _escaped(text: str) -> str:
    """Users' text, as Markdown that shows that text and nothing else."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return re.sub(r"[\\`*_\[\]<>&|~$!@]|:(?=//)|(?<=www)\.", r"\\\g<0>", text)
