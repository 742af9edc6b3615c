"""A private run on data and a module in memory."""

import difflib
import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from fedbound._api import AnyPath, folder_of
from fedbound._privacy import RunPrivacy
from fedbound._progress import in_notebook, task
from fedbound.sim.config.data import Data
from fedbound.sim.config.declarations import as_arguments
from fedbound.sim.config.file import parse_config
from fedbound.sim.config.protocol import Protocol
from fedbound.sim.config.run import Config, Model
from fedbound.sim.errors import InputError, Undeclared
from fedbound.sim.files.lock import require_unused

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame
    from torch.nn import Module

    from fedbound.sim.models.description import Description
    from fedbound.sim.models.predictor import Predictor

# The table of a config that each setting belongs in; the top level's name is empty.
_TABLE_OF = {
    key: table
    for table, schema in (("", Config), ("data", Data), ("model", Model), ("protocol", Protocol))
    for key, declared in schema.model_fields.items()
    if declared.description and key not in ("source", "kind", "sweep", "format")
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Trained:
    """A model that `train` has trained, with its guarantee and the run's measurements.

    The guarantee covers one model, and none of the tables or scores. `model` is the first
    replicate's module, and `predictor` is that model for raw rows.

    Attributes:
        models: One trained module for each replicate, in eval mode.
        rounds: The measurements, with a row for each replicate and round.
        clients: The measurements, with a row for each client's update.
        privacy: The run's guarantee. Its `coverage` says in words what it covers.
        loss: The final training loss, averaged over the replicates as the scores are.
        test_accuracy: The final accuracy on the test rows, or None without classes or test rows.
        scores: Every final score on held-out rows, such as `test_loss` and `test_auc`.
        baseline: The scores of the best constant model.
        class_names: The label of each of a model's outputs.
        feature_names: The name of each of a model's inputs, if the data is a table.
        client_names: The data's own name for each number in `clients["client"]`.
        notes: What was read, what was left out, and what ε covers.
        folder: The run folder, or None if the run was not stored.
    """

    models: list["Module"]
    rounds: "DataFrame"
    clients: "DataFrame"
    privacy: RunPrivacy
    loss: float | None
    test_accuracy: float | None
    scores: dict[str, float] = field(default_factory=dict)
    baseline: dict[str, float] = field(default_factory=dict)
    class_names: list[str]
    feature_names: list[str]
    client_names: list[str]
    notes: list[str]
    folder: Path | None
    _description: "Description | None" = None
    _kept_in: Path | None = None  # `folder`, or a temporary one

    def __repr__(self) -> str:
        own, scores = self.privacy, {"training loss": self.loss} | self.scores
        shown = (f"{k.replace('_', ' ')} {v:.4g}" for k, v in scores.items() if v is not None)
        simulated = any("describes a simulation" in line for line in own.coverage)
        kind = self._description.kind if self._description else "own"
        name = type(self.model).__name__ if kind == "own" else kind
        return "\n".join(
            [
                f"Model: {name}, after {self.rounds['round'].max() + 1:,} rounds",
                f"Privacy: {own.in_words}" + ", as a simulation" * simulated,
                f"Scores, which are not private: {', '.join(shown)}",
            ]
        )

    def plot(self) -> "Figure":
        """Draw the loss, the gradient's norm and the test accuracy by round. It is not private."""
        from fedbound.analysis.figures.plotting import shown_in_notebooks
        from fedbound.analysis.figures.run import training_figure
        from fedbound.sim.store.folder import read_run

        drawn = training_figure(read_run(folder_of(self)))
        if drawn.figure is None:
            raise InputError(drawn.caption)
        return shown_in_notebooks(drawn.figure)

    @property
    def model(self) -> "Module":
        return self.models[0]

    @property
    def predictor(self) -> "Predictor":
        """`model` as `load` gives it: for raw rows, in the data's own labels or units."""
        from fedbound.sim.models.predictor import Predictor

        assert self._description is not None
        return Predictor(self.model, self._description)


def train(
    data: Any,
    model: "Module | str | None" = None,
    *,
    loss: "Callable[..., Any] | str | None" = None,
    out: AnyPath | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> Trained:
    """Train a model by federated averaging, with differential privacy for each user.

    In each round a sampled cohort of users trains locally. Their updates are clipped and summed,
    and the sum gets Gaussian noise. That noise is secret unless a `seed` is given, which makes the
    run a repeatable simulation with no real privacy. docs/data.md has examples.

    Args:
        data: A DataFrame; the path of a file or folder; tensors or arrays as `(x, y)` or
            `(x, y, client)`; a dict of arrays with the keys of an .npz file; or a tokenizer's
            output with a `client` for each text, as docs/data.md describes.
        model: An `nn.Module`, of which a copy is trained, or a config's `model.kind`, such as
            "mlp". By default it is "logistic", or "auto" if any settings are left to be chosen.
        loss: A function `loss(outputs, labels)`, or "file.py:name" for it, in place of
            cross-entropy or the squared error.
        out: A new folder in which to store the run. Without one, `report`, `release` and
            `privacy` take the result itself, for as long as this process keeps it.
        progress: Whether to print notes and a progress bar to standard error. By default that is
            done in a notebook. The settings that were chosen are printed unless this is False.
        settings: Keys from any table of a config, as docs/configuration.md lists them. It needs
            `target_epsilon` or `noise_multiplier`. That page says how the rest is chosen.

    Returns:
        The trained model, its guarantee and the run's measurements.
    """
    import torch

    from fedbound._jobs import simulate
    from fedbound.sim.models.learner import Learner
    from fedbound.sim.problems.build import build_problem
    from fedbound.sim.store.folder import read_run
    from fedbound.sim.store.key_file import KEY_FILE

    if not isinstance(model, str | torch.nn.Module | None):
        raise InputError(f"model is a {type(model).__name__}. Give an nn.Module, or a kind's name.")
    users_loss = loss if callable(loss) else None
    stored = isinstance(data, str | os.PathLike)
    config = _config(
        source=os.fspath(data) if stored else "<data in memory>",
        kind=model if isinstance(model, str | None) else f"<{type(model).__name__}>",
        settings=settings | {"loss": loss if users_loss is None else "<loss>"},
    )
    if out is not None:
        require_unused(Path(out))
    rows, module = None if stored else _on_host(data), None if isinstance(model, str) else model
    shown = in_notebook() if progress is None else progress
    with ExitStack() as held:
        held.enter_context(torch.inference_mode(False))
        for kind in {"cpu", "cuda"} if torch.cuda.is_available() else {"cpu"}:
            held.enter_context(torch.autocast(kind, enabled=False))  # it would round the clip
        try:
            with task("Reading the data", shown):
                problem = build_problem(config, rows=rows, module=module, loss=users_loss)
        except Undeclared as refusal:
            raise as_arguments(refusal) from None
        assert isinstance(problem, Learner)
        scratch = TemporaryDirectory(prefix="fedbound-") if out is None else None
        folder = Path(scratch.name, "run") if scratch else Path(out or "")
        with ExitStack() as unless_it_ends:
            if scratch:
                unless_it_ends.enter_context(scratch)
            final = simulate(config, problem, folder, shown, tells_choice=progress is None)
            unless_it_ends.pop_all()
        if scratch:  # nobody can resume it
            (folder / KEY_FILE).unlink(missing_ok=True)
        models = [problem.module(point) for point in final]
        run = read_run(folder)
        rounds, clients = run.rounds, run.clients
    summary = run.summary
    sampled = [summary.sampled_curves] if summary.sampled_curves else []
    trained = Trained(
        models=models,
        rounds=rounds,
        clients=clients,
        privacy=RunPrivacy(
            epsilon=rounds["epsilon"].max(),
            delta=summary.delta,
            noise_multiplier=run.config.protocol.sigma,
            accountant=summary.accountant,
            adjacency=summary.adjacency,
            coverage=summary.coverage,
        ),
        loss=summary.final_loss,
        test_accuracy=summary.final_test_accuracy,
        scores=summary.scores,
        baseline=summary.baseline,
        class_names=problem.names.classes,
        feature_names=problem.names.features,
        client_names=problem.names.clients,
        notes=list(dict.fromkeys([*summary.notes, *sampled, *summary.coverage])),
        folder=None if out is None else Path(out),
        _description=problem.description,
        _kept_in=folder.absolute(),
    )
    if scratch:
        weakref.finalize(trained, scratch.cleanup)
    return trained


def _config(source: str, kind: str | None, settings: Mapping[str, Any]) -> Config:
    tables: dict[str, Any] = {"data": {"source": source}, "model": {}, "protocol": {}}
    if kind is not None:
        tables["model"]["kind"] = kind
    for key, value in settings.items():
        if key not in _TABLE_OF:
            close = difflib.get_close_matches(key, _TABLE_OF, n=1) or _TABLE_OF
            raise InputError(f"train has no setting {key}. Did you mean {' or '.join(close)}?")
        tables.get(_TABLE_OF[key], tables)[key] = value
    return parse_config(tables, "train")


def _on_host(data: Any) -> Any:
    import torch

    if isinstance(data, tuple | list):
        if len(data) not in (2, 3):
            raise InputError(f"data has {len(data)} parts. Give (x, y) or (x, y, client).")
        data = dict(zip(("x", "y", "client"), data, strict=False))
    if not isinstance(data, Mapping):
        return data if data is not None else ()

    def array(tensor: torch.Tensor) -> Any:
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)

    return {key: array(v) if isinstance(v, torch.Tensor) else v for key, v in data.items()}
