"""What every table of a config shares: strict keys, in any letter case, and strict numbers."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator


def _not_a_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Numeric = BeforeValidator(_not_a_truth_value)
AnyCase = BeforeValidator(_lower)
Count = Annotated[int, Numeric]
Number = Annotated[float, Numeric]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _keys_in_any_case(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        keys = [_lower(key) for key in table]
        for key in keys:
            if key in cls.model_fields and keys.count(key) > 1:
                raise ValueError(f"{key} is given twice, in different letter case; keep one")
        return dict(zip(keys, table.values(), strict=True))
