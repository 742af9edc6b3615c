"""Digests of what a config only names: the rows as they were loaded, and a user's code."""

import hashlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fedbound.sim.algorithm.problem import Problem
from fedbound.sim.config.assemble import own_algorithm
from fedbound.sim.config.given import in_memory
from fedbound.sim.config.run import MODEL_KINDS, Config, Model
from fedbound.sim.files.user_code import imported_files
from fedbound.sim.measure.user import load_quantities, signature_of
from fedbound.sim.models.learner import Learner

IMPORTS = " imports"  # after a key, for the modules that its file imports
_NUMBERS_AT_ONCE = 2**20  # unpacked, or copied from the device
_known: WeakKeyDictionary[Problem, dict[str, str]] = WeakKeyDictionary()


def fingerprints(config: Config, problem: Problem) -> dict[str, str]:
    """By the key that names each. Paths do not enter them, so files may move."""
    code = {}
    if of_user := own_algorithm(config.protocol):
        code["protocol.algorithm"] = of_user.algorithm.name
    if declared := load_quantities(config.quantities):
        described = [(q.name, q.table, signature_of(q)) for q in declared]
        code["quantities"] = _digest([ascii(described).encode()])
    return _of_problem(config, problem) | code


def _of_problem(config: Config, problem: Problem) -> dict[str, str]:
    if not isinstance(problem, Learner):
        return {}
    if problem not in _known:
        found, kind = {"data.source": _digest(_rows(problem))}, (config.model or Model()).kind
        if kind not in MODEL_KINDS and not in_memory(kind):
            found["model.kind"] = _digest(_model(problem, kind))
        if (loss := (config.model or Model()).loss) and not in_memory(loss):
            file, _, name = loss.rpartition(":")
            found["model.loss"] = _digest([name.encode(), _text(Path(file))])
        for key, reference in ("model.kind", kind), ("model.loss", loss or ""):
            if key in found and (more := imported_files(Path(reference.rpartition(":")[0]))):
                found[key + IMPORTS] = _digest(map(_text, more))
        _known[problem] = found
    return _known[problem]


def _rows(problem: Learner) -> Iterator[Tensor | bytes]:
    yield from (problem.features, problem.labels, torch.from_numpy(problem.counts))
    for rows in problem.held_out.values():
        yield from rows
    yield ascii(tuple(problem.names)).encode()


def _model(problem: Learner, kind: str) -> Iterator[Tensor | bytes]:
    """Its file, the files beside it that define its layers, and all that it starts with."""
    file, _, factory = kind.rpartition(":")
    module, main_file = problem.module(problem.start), Path(file).resolve()
    homes = {sys.modules.get(type(layer).__module__) for layer in module.modules()}
    files = {Path(path).resolve() for home in homes if (path := getattr(home, "__file__", None))}
    yield factory.encode()
    beside = sorted(path for path in files - {main_file} if path.parent == main_file.parent)
    for path in main_file, *beside:
        yield _text(path)
    for tensor in *module.parameters(), *module.buffers():
        yield tensor.detach().to_dense()


def _text(path: Path) -> bytes:
    return path.read_bytes().replace(b"\r\n", b"\n")


def _digest(parts: Iterable[Tensor | bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, bytes):
            digest.update(b"%d:%b" % (len(part), part))
            continue
        digest.update(str(tuple(part.shape)).encode())
        for piece in _pieces(part):
            digest.update(piece.cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _pieces(values: Tensor) -> Iterator[Tensor]:
    """Yield the numbers in order, a few rows at a time, so that packed rows are never all whole."""
    if count := values.numel():
        rows = values if values.shape else values[None]
        for some in rows.split(max(1, _NUMBERS_AT_ONCE * len(rows) // count)):
            yield some.reshape(-1)
