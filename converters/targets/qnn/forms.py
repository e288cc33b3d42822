"""Looks up what the HTP takes and gets right in support.json, which only `python -m benchmarks.qnn_sweep` writes."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from onnx import TensorProto

from converters.ir import Value, ops
from converters.ir.types import short_name
from converters.targets.onnx.nodes import Names, Nodes
from converters.targets.onnx.operators import EMITTERS

SUPPORT_FILE = Path(__file__).with_name("support.json")


@cache
def support() -> Any:
    """Returns the contents of support.json.

    `forms` gives, by form and element type, the highest rank that works, or why none does.
    `groups` gives, by ONNX operator and integer width, whether it works as a QDQ group.
    """
    return json.loads(SUPPORT_FILE.read_bytes())


def operator_of(op: Value) -> str:
    """Returns the ONNX operator that the writer makes of an op in native form. Several are joined by "+"."""
    out = Nodes(Names(), Names(), lambda _, name: TensorProto(name=name))
    EMITTERS[op.prim](out, op, *[""] * len(op.operands))
    return "+".join(node.op_type for node in out.nodes)


def runs_as_group(operator: str, width: str) -> bool:
    return bool(support()["groups"].get(operator, {}).get(width) == "works")


def has_wide_pads(window: ops.Window) -> bool:
    return any(max(pads) >= extent for pads, extent in zip(window.pads, window.extents, strict=True))


def _variant(op: Value) -> str | None:
    """Names the attributes of an op that decide whether the HTP takes it."""
    window = op.attrs.get("window")
    if window:
        traits = {
            "3d": window.rank > 2,
            "dilated": max(window.dilations) > 1,
            "wide_pads": op.prim is ops.conv and has_wide_pads(window),
            "extended": min(min(pads) for pads in window.pads) < 0,
            "padded": op.prim is ops.average_pool and (any(map(any, window.pads)) or op.operands[0].prim is ops.pad),
        }
        return (
            ".".join([*([op.attrs["kind"]] if "kind" in op.attrs else []), *(x for x in traits if traits[x])]) or None
        )
    if op.prim is ops.convert:
        return f"to_{short_name(op.dtype)}"
    if op.prim is ops.slice_:
        return "strided" if max(op.attrs["strides"]) > 1 else None
    if op.prim in (ops.divide, ops.power):
        other = op.operands[1]
        return None if not other.is_constant else "by_constant" if other.shape != op.shape else "by_whole_constant"
    return op.attrs.get("kind")


def form_of(op: Value) -> tuple[str, str]:
    """Returns an op's keys in support.json, such as "reduce.sum" and "i32"."""
    variant, data = _variant(op), op.operands[1 if op.prim is ops.select else 0]
    return f"{op.prim.name}.{variant}" if variant else op.prim.name, short_name(data.dtype)


def rank_of(op: Value) -> int:
    return max(x.rank for x in (op, *op.operands))


def highest_rank(op: Value) -> int:
    """Returns the highest rank at which the op's form works, or −1 if there is none."""
    form, dtype = form_of(op)
    found = support()["forms"].get(form, {}).get(dtype)
    return found if isinstance(found, int) else -1
