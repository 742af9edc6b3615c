"""JSON files that carry a format version."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from fedbound.sim.errors import InputError

_Model = TypeVar("_Model", bound=BaseModel)


class _Versioned(BaseModel):
    format: int


def read_json(path: Path, schema: type[_Model], newest: int) -> _Model:
    content = path.read_text(encoding="utf-8-sig", errors="replace")
    try:
        version = _Versioned.model_validate_json(content).format
        if version > newest:
            raise InputError(f"{path}: format {version} is newer than this fedbound; upgrade it.")
        return schema.model_validate_json(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"{part}: " for part in first["loc"])
        raise InputError(f"{path} is damaged ({where}{first['msg']}). Restore it.") from None


def write_json(path: Path, content: BaseModel) -> None:
    """Replace the file in one step, so that a reader never sees half of it."""
    draft = path.with_name(f".{path.name}")
    draft.write_text(content.model_dump_json(indent=2) + "\n", encoding="utf-8")
    draft.replace(path)
