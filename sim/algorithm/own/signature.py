"""Telling whether two pieces of a user's code are the same, wherever each was loaded from."""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


def signature(code: Iterable[Callable[..., Any]], results: Iterable[Tensor], more: str = "") -> str:
    """Of the functions' source, and their results on fixed inputs, which show their constants."""
    sums = [(r.flatten().double().asinh() * torch.arange(r.numel()).cos()).sum() for r in results]
    shown = [round(float(total), 9) + 0.0 for total in sums]
    return hashlib.sha256(repr((list(map(_source, code)), shown, more)).encode()).hexdigest()[:8]


def _source(function: Callable[..., Any]) -> str:
    """Without comments or layout. A function typed at a prompt has none."""
    try:
        return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
    except (OSError, TypeError, SyntaxError):
        return ""
