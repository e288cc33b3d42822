"""The body that starts a batch: models × targets × option sets."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from converters.targets import TARGETS


def require_storable(options: Any) -> None:
    """Raises ValueError for NaN and lone surrogates, which JSON columns don't take."""
    json.dumps(options, ensure_ascii=False, allow_nan=False).encode()


def _storable(options: dict[str, Any]) -> dict[str, Any]:
    try:
        require_storable(options)
    except (TypeError, RecursionError) as invalid:
        raise ValueError(str(invalid)) from None
    if wrong := [target for target in TARGETS if not isinstance(options.get(target, {}), dict)]:
        raise ValueError(f'"{wrong[0]}" must hold the options for that target')
    return options


Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
OptionSet = Annotated[
    dict[str, Any],
    AfterValidator(_storable),
    Field(description="Options for every target. A key that is a target's name holds options for that one alone."),
]
OptionSets = Annotated[dict[str, OptionSet], Field(min_length=1)] | Annotated[list[OptionSet], Field(min_length=1)]
ONE_SET: dict[str, dict[str, Any]] = {"default": {}}


class BatchModel(BaseModel):
    model_config = ConfigDict(extra="forbid")

    id: Digest = Field(description="From POST /v1/models.")
    name: str | None = Field(None, description="By default, that of the file.")
    inputs_id: Digest | None = Field(None, description="From POST /v1/inputs.")
    options: OptionSet = {}


class BatchRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str = ""
    models: list[BatchModel | Digest] = Field(min_length=1)
    targets: list[Annotated[str, Field(json_schema_extra={"enum": list(TARGETS)})]] = Field(min_length=1)
    option_sets: OptionSets = Field(ONE_SET, description="By name. Those of a list are named 1, 2 and so on.")
    cache: bool = Field(True, description="False converts again what was converted before.")

    @property
    def listed_models(self) -> list[BatchModel]:
        return [BatchModel(id=model) if isinstance(model, str) else model for model in self.models]

    @property
    def named_option_sets(self) -> dict[str, dict[str, Any]]:
        sets = self.option_sets
        return sets if isinstance(sets, dict) else {str(number): one for number, one in enumerate(sets, 1)}

    @property
    def job_count(self) -> int:
        return len(self.models) * len(set(self.targets)) * len(self.option_sets)


def options_for(target: str, *option_sets: Mapping[str, Any]) -> dict[str, Any]:
    """Later sets win. Options that are mappings, such as `dims`, are merged."""
    merged: dict[str, Any] = {}
    for given in option_sets:
        for key, value in [*given.items(), *given.get(target, {}).items()]:
            if key not in TARGETS:
                both_map = isinstance(value, dict) and isinstance(merged.get(key), dict)
                merged[key] = merged[key] | value if both_map else value
    return merged
