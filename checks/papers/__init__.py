"""Each paper's claims, under the name that its formulas have in theory/papers."""

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache

from fedbound.checks.judging.lazy import Lazy
from fedbound.checks.judging.paper import Paper

FIRST_PAPER = "blur-lus"


@cache
def library() -> Mapping[str, Paper]:
    """Return the `PAPER` of every module here, with the first paper first.

    A paper has its module's name, with hyphens for underscores. It is loaded when it is looked up,
    since declaring its algorithms takes trial runs of them.
    """
    modules = {m.name.replace("_", "-"): m.name for m in pkgutil.iter_modules(__path__)}
    names = sorted((n for n in modules if n[0] != "-"), key=lambda name: name != FIRST_PAPER)
    return Lazy(names, lambda name: importlib.import_module(f"{__name__}.{modules[name]}").PAPER)
