"""The base model and shared field types of scenario sections."""

from typing import Annotated, Any, TypeAlias, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

UnitInterval: TypeAlias = Annotated[float, Field(ge=0, le=1)]
Position: TypeAlias = tuple[float, float]
"""Coordinates in metres from the hall's corner, along its length and its width."""


class ScenarioSection(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _normalize_choice_case(cls, provided: Any, info: ValidationInfo) -> Any:
        if not isinstance(provided, str):
            return provided
        choices = get_args(cls.model_fields[str(info.field_name)].annotation)
        return next(
            (choice for choice in choices if isinstance(choice, str) and choice.lower() == provided.lower()),
            provided,
        )
