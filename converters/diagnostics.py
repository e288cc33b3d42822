"""Diagnostics, which say what went wrong, where, and what to do about it."""

import re
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Literal

from pydantic import BaseModel, Field


class Code(StrEnum):
    """Stable diagnostic codes. docs/debugging.md explains each."""

    UNKNOWN_TARGET = "unknown_target"
    UNKNOWN_OPTION = "unknown_option"
    INVALID_OPTION = "invalid_option"
    FILE_CONFLICT = "file_conflict"
    UNREADABLE_FILE = "unreadable_file"
    EMPTY_FILE = "empty_file"
    GIT_LFS_POINTER = "git_lfs_pointer"
    UNSUPPORTED_FORMAT = "unsupported_format"
    INVALID_ARCHIVE = "invalid_archive"
    UNSAFE_ARCHIVE = "unsafe_archive"
    AMBIGUOUS_ARCHIVE = "ambiguous_archive"
    TRUNCATED_MODEL = "truncated_model"
    INVALID_MODEL = "invalid_model"
    INVALID_NODE = "invalid_node"
    INVALID_INPUTS = "invalid_inputs"
    NOT_NORMALIZED = "not_normalized"
    NO_LABELS = "no_labels"
    SAMPLES_SKIPPED = "samples_skipped"
    MISSING_EXTERNAL_DATA = "missing_external_data"
    UNSAFE_EXTERNAL_DATA = "unsafe_external_data"
    UNSUPPORTED_OPSET = "unsupported_opset"
    UNSUPPORTED_OPERATOR = "unsupported_operator"
    UNSUPPORTED_TYPE = "unsupported_type"
    DYNAMIC_OPERAND = "dynamic_operand"
    UNBOUND_DIMENSION = "unbound_dimension"
    DEFAULTED_DIMENSION = "defaulted_dimension"
    PINNED_DIMENSION = "pinned_dimension"
    SIZE_OVERFLOW = "size_overflow"
    NOT_A_DECODER = "not_a_decoder"
    EXPLICIT_STATE = "explicit_state"
    NO_TOKENIZER = "no_tokenizer"
    NARROWED_TYPE = "narrowed_type"
    INVALID_SCALE = "invalid_scale"
    QUANTIZED_THROUGH_FLOAT = "quantized_through_float"
    FLOAT_INTERFACE = "float_interface"
    NEEDS_FLOAT = "needs_float"
    CALIBRATION_FAILED = "calibration_failed"
    QUANTIZATION_LOSS = "quantization_loss"
    SCALAR_FLOAT = "scalar_float"
    SCALAR_NODE = "scalar_node"
    SLOW_NODE = "slow_node"
    NO_FLOAT16 = "no_float16"
    FLOAT16_RANGE = "float16_range"
    LARGE_ALLOCATION = "large_allocation"
    NO_MESA_FIGURES = "no_mesa_figures"
    COMPILED_AS_WRITTEN = "compiled_as_written"
    SPILLS = "spills"
    EXPORT_FAILED = "export_failed"
    EXPORT_MISMATCH = "export_mismatch"
    MISSING_EXTRA = "missing_extra"
    NEEDS_EXTENSION = "needs_extension"
    WITHIN_ONE_STEP = "within_one_step"
    EXACT_BUT_SLOW = "exact_but_slow"
    NO_ESTIMATE = "no_estimate"
    BOTH_BRANCHES_RUN = "both_branches_run"
    SYNTAX_ERROR = "syntax_error"
    UPGRADED = "upgraded"
    UNREPRESENTABLE_VALUE = "unrepresentable_value"
    NOT_LEGALIZABLE = "not_legalizable"
    VERIFICATION_MISMATCH = "verification_mismatch"
    NOT_VERIFIED = "not_verified"
    VERIFICATION_INCONCLUSIVE = "verification_inconclusive"
    PRECISION_LOSS = "precision_loss"
    DEVICE_UNAVAILABLE = "device_unavailable"
    BUNDLE_CHANGED = "bundle_changed"
    WRONG_MODEL = "wrong_model"
    REFERENCES_DISAGREE = "references_disagree"
    NOT_EXPLAINED = "not_explained"
    NO_REPRODUCER = "no_reproducer"
    ARTIFACT_REJECTED = "artifact_rejected"
    SIZE_LIMIT = "size_limit"
    TIME_LIMIT = "time_limit"
    MEMORY_LIMIT = "memory_limit"
    CONVERTER_CRASHED = "converter_crashed"
    WORKER_LOST = "worker_lost"
    CANCELLED = "cancelled"
    SERVER_ERROR = "server_error"
    INTERNAL_ERROR = "internal_error"


class Diagnostic(BaseModel):
    severity: Literal["error", "warning", "info"]
    code: str = Field(description="A stable identifier for programs to match on.")
    message: str
    node: str | None = Field(None, description="The source node at fault, where there is one.")
    op: str | None = Field(None, description="That node's operator.")
    hint: str | None = Field(None, description="What to do about it.")

    @property
    def reason(self) -> str:
        """The message, without the node that it starts with."""
        return self.message.removeprefix(f'{self.op} "{self.node}": ')

    @property
    def cause(self) -> tuple[object, ...]:
        """A grouping key that is equal for nodes that differ only in their names and sizes."""
        general = re.sub(r"\[[^\]]*\]|\b\d[\d,.]*", "", self.reason) if self.node else self.reason
        return self.severity, self.code, self.op, general, self.hint

    def __str__(self) -> str:
        return f"{self.severity}[{self.code}]: {self.message}" + (f" {self.hint}" if self.hint else "")


def error(code: Code, message: str, hint: str | None = None) -> Diagnostic:
    return Diagnostic(severity="error", code=code.value, message=message, hint=hint)


def warning(code: Code, message: str, hint: str | None = None) -> Diagnostic:
    return Diagnostic(severity="warning", code=code.value, message=message, hint=hint)


def by_cause(diagnostics: Iterable[Diagnostic]) -> list[list[Diagnostic]]:
    groups: dict[tuple[object, ...], list[Diagnostic]] = {}
    for diagnostic in diagnostics:
        groups.setdefault(diagnostic.cause, []).append(diagnostic)
    return list(groups.values())


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class ConversionError(Exception):
    """Ends a conversion, with every cause that was found."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__("\n".join(map(str, diagnostics)))
        self.diagnostics = diagnostics


class NodeError(Exception):
    """Refuses one op. The graph's walker adds the node's name, and continues."""

    def __init__(self, reason: str, hint: str | None = None, code: Code = Code.UNSUPPORTED_OPERATOR) -> None:
        super().__init__(reason)
        self.reason, self.hint, self.code = reason, hint, code

    def at(self, node: str, op: str) -> Diagnostic:
        message = f'{op} "{node}": {self.reason.rstrip(".")}.'
        return error(self.code, message, self.hint).model_copy(update={"node": node, "op": op})
