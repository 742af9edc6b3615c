"""Publishing a run's model, and using one that was published."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from fedbound._api import AnyPath, folder_of

if TYPE_CHECKING:
    from torch.nn import Module

    from fedbound._train import Trained
    from fedbound.sim.models.predictor import Predictor


def release(
    folder: "AnyPath | Trained", out: AnyPath, *, also: "Iterable[AnyPath | Trained]" = ()
) -> Path:
    """Write the part of a run that its privacy guarantee covers, which may be published.

    That is the first replicate's model, its preprocessing, the guarantee and a model card. The rest
    of a run folder is not private.

    Args:
        folder: The folder of a complete run on your own data, with no `seed`, or what `train`
            returned.
        out: A new folder for the release.
        also: Other runs on the same users. The model card then states the total ε of them all.

    Returns:
        The path of the release, which `load` reads.

    Raises:
        InputError: If the run is not private, as when its noise came from a seed, its ε is
            infinite, or its data does not name its users. docs/privacy.md lists every case.
    """
    from fedbound.analysis.release import write_release

    others = also if isinstance(also, Iterable) and not isinstance(also, str) else [also]
    write_release(folder_of(folder), Path(out), [folder_of(run) for run in others])
    return Path(out)


def load(folder: AnyPath, module: "Module | None" = None) -> "Predictor":
    """Load a released model, to predict with it. Nothing is unpickled, and no stored code is run.

    Args:
        folder: A folder that `release` wrote.
        module: If a module of your own was trained, one that is built in the same way. A copy of it
            gets the weights. For a peft adapter, the base model is enough.

    Returns:
        A predictor. Its `predict` and `predict_proba` take raw rows, and `predict` answers in the
        data's own labels or units.
    """
    from fedbound.sim.store.trained import load_model

    return load_model(Path(folder), module)
