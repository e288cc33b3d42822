"""The request body that starts a batch: models × targets × option sets."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Discriminator, Field, JsonValue, Tag

from app.option_text import require_storable
from converters.targets import TARGETS


def _storable(options: dict[str, Any]) -> dict[str, Any]:
    try:
        require_storable(options)
    except (TypeError, RecursionError) as invalid:
        raise ValueError(str(invalid)) from None
    if wrong := [target for target in TARGETS if not isinstance(options.get(target, {}), dict)]:
        raise ValueError(f'"{wrong[0]}" must hold the options for that target')
    return options


def _digest(text: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", text):
        raise ValueError("give the `id` of a stored file, which has 64 hexadecimal digits")
    return text


EXAMPLE = "example"  # This id names the model of `lowerdeck example`.
Digest = Annotated[str, AfterValidator(_digest)]
ModelId = Annotated[str, AfterValidator(lambda text: text if text == EXAMPLE else _digest(text))]
OptionSet = Annotated[
    dict[str, Any],
    AfterValidator(_storable),
    Field(description="Options for every target. A key that is a target's name holds options for only that target."),
]
ONE_SET: dict[str, dict[str, Any]] = {"default": {}}


class BatchModel(BaseModel):
    model_config = ConfigDict(extra="forbid")

    id: ModelId = Field(description=f"An id from POST /v1/models, or `{EXAMPLE}` for a small built-in model.")
    name: str | None = Field(None, description="The model's name in the batch. The default is the file's name.")
    inputs_id: Digest | None = Field(None, description="The id of sample inputs from POST /v1/inputs.")
    options: OptionSet = {}


# A plain union would report each mistake once for every alternative.
_ModelOrId = Annotated[
    Annotated[BatchModel, Tag("<object>")] | Annotated[ModelId, Tag("<id>")],
    Discriminator(lambda given: "<id>" if isinstance(given, str) else "<object>"),
]
_OptionSets = Annotated[
    Annotated[dict[str, OptionSet], Field(min_length=1), Tag("<object>")]
    | Annotated[list[OptionSet], Field(min_length=1), Tag("<list>")],
    Discriminator(lambda given: "<list>" if isinstance(given, list) else "<object>"),
]
_SAMPLE: JsonValue = {
    "name": "first try",
    "models": [EXAMPLE],
    "targets": ["tosa", "stablehlo"],
    "option_sets": {"plain": {}, "strict": {"tolerance": 1e-4}},
}


class BatchRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", json_schema_extra={"examples": [_SAMPLE]})

    name: str = ""
    models: list[_ModelOrId] = Field(min_length=1)
    targets: list[Annotated[str, Field(json_schema_extra={"enum": list(TARGETS)})]] = Field(min_length=1)
    option_sets: _OptionSets = Field(ONE_SET, description="Option sets by name, or a list, named 1, 2 and so on.")
    cache: bool = Field(True, description="False converts again, even if the result is cached.")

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
    """Merges option sets for one target. Later sets win, and mappings such as `dims` are merged key by key."""
    merged: dict[str, Any] = {}
    for given in option_sets:
        for key, value in [*given.items(), *given.get(target, {}).items()]:
            if key not in TARGETS:
                both_map = isinstance(value, dict) and isinstance(merged.get(key), dict)
                merged[key] = merged[key] | value if both_map else value
    return merged
