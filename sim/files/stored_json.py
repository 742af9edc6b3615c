"""JSON files that carry a format version."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from fedbound.sim.errors import InputError
from fedbound.sim.files.atomic import write_whole

_Model = TypeVar("_Model", bound=BaseModel)


class _Versioned(BaseModel):
    format: int


def read_json(path: Path, schema: type[_Model], newest: int) -> _Model:
    content = path.read_text(encoding="utf-8-sig", errors="replace")
    try:
        require_format(path, _Versioned.model_validate_json(content).format, newest)
        return schema.model_validate_json(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"{part}: " for part in first["loc"])
        raise InputError(f"{path} is damaged ({where}{first['msg']}). Restore it.") from None


def write_json(path: Path, content: BaseModel) -> None:
    write_whole(path, f"{content.model_dump_json(indent=2)}\n".encode())


def require_format(path: Path, version: int, newest: int) -> None:
    if version > newest:
        raise InputError(f"{path}: format {version} is newer than this fedbound; upgrade it.")
