"""Running a user's Python file, with its failures as messages that name the line."""

import os
import runpy
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from fedbound.sim.errors import InputError


def run_file(path: Path) -> dict[str, Any]:
    """The file's global names. What it prints goes to standard error, clear of any JSON."""
    if not os.path.isfile(path):  # Path.is_file raises for a name that is too long
        raise InputError(f"{path}: no such file. Give the path of a Python file.")
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # as for a script, the modules beside it can be imported
    try:
        with redirect_stdout(sys.stderr):
            return runpy.run_path(str(path), run_name="fedbound_user_code")
    except (Exception, SystemExit) as error:
        raise InputError(_located(error, str(path))) from error


def load_callable(reference: str) -> Callable[..., Any]:
    """The function or class that `file.py:name` names."""
    file, _, name = (part.strip() for part in reference.rpartition(":"))
    if not file or not name.isidentifier():
        raise InputError(f"{reference} does not name a function. Write it as file.py:name.")
    names = run_file(Path(file))
    if not callable(names.get(name)):
        own = [k for k, v in names.items() if getattr(v, "__module__", "") == names["__name__"]]
        raise InputError(f"{file} has no function {name}. It defines: {', '.join(own) or 'none'}.")
    return names[name]


def failure(error: BaseException, function: Callable[..., Any]) -> str:
    """What went wrong in a user's function, and where in its file."""
    code = getattr(function, "__code__", None)
    return _located(error, code.co_filename if code else repr(function)).rstrip(".")


def _located(error: BaseException, file: str) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
    line = f", line {frames[-1].lineno}" if frames else ""
    return f"{file}{line}: {type(error).__name__}: {error}"
