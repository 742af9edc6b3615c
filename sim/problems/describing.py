"""How a problem that was built takes its rows, and what its outputs mean."""

from fedbound.sim.config.data import Data
from fedbound.sim.config.run import Model
from fedbound.sim.data.federation import Federation
from fedbound.sim.data.preprocessing import Preprocessing, Statistics
from fedbound.sim.models.adapter import adapter_config
from fedbound.sim.models.description import Description
from fedbound.sim.models.fitting import Fit
from fedbound.sim.models.learner import Learner
from fedbound.sim.models.tasks import Classification


def described(
    problem: Learner,
    spec: Data,
    model: Model,
    data: Federation,
    statistics: Statistics | None,
    fit: Fit | None,
) -> Description:
    """`fit` is None for a model whose gradients are written by hand."""
    task, text = (fit.task, fit.manner.text) if fit else (problem.task, None)
    steps = Preprocessing(
        columns=data.columns,
        decimal=spec.decimal,
        separator=data.separator,
        missing=spec.missing,
        pixels=data.byte_images and problem.features.is_floating_point(),
        statistics=statistics,
    )
    by_task = "logistic" if data.class_names else "linear"
    return Description(
        kind="own" if model.is_own else by_task if model.kind == "auto" else model.kind,
        hidden=model.hidden if model.kind == "mlp" else [],
        preprocessing=steps,
        shape=() if text else tuple(problem.features.shape[1:]),  # the longest text is private
        dtype=str(problem.features.dtype).removeprefix("torch."),
        channels_first=fit.as_images if fit else True,
        casts_indices=fit.manner.casts_indices if fit else False,
        text=text,
        output=fit.manner.output if fit else None,
        outputs=task.classes if isinstance(task, Classification) else data.classes,
        class_axis=task.axis if isinstance(task, Classification) else -1,
        chances=isinstance(task, Classification) and task.chances,
        label_shape=() if text and text.per_token else data.labels.shape[1:],
        classes=[] if text and text.language_model else data.class_names,
        classes_are_text=data.labels_are_text,
        adapter=adapter_config(fit.module) if fit else None,
    )
