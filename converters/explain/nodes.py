"""nodes.json: what each source node became, by which route, and what it costs."""

from collections import Counter, defaultdict
from typing import Literal

from pydantic import BaseModel, Field

from converters.explain.attempt import Attempt
from converters.explain.parts import holder_of
from converters.importers.source import PREPROCESS_OP, CuttableSource
from converters.ir import ops
from converters.ir.symbols import example_of


class NodeRecord(BaseModel):
    name: str
    op: str
    reads: list[int] = Field(description="The nodes that feed it, by their place in this list.")
    route: Literal["ops", "kernel", "float", "integer", "folded", "refused", "unknown"] = "unknown"
    became: dict[str, int] = Field({}, description="Ops of the artifact, or functions of its code.")
    multiply_adds: int = 0
    bytes: int = Field(0, description="The size of its results and its weights, in the source.")
    launches: int | None = None
    bytes_moved: int | None = None
    packets: int | None = None


class NodeList(BaseModel):
    nodes: list[NodeRecord]


def describe_nodes(whole: Attempt, source: CuttableSource) -> NodeList:
    report, places = whole.recorder.report, {x: n for n, node in enumerate(source.nodes) for x in node.gives}
    places |= {x: n for n, node in enumerate(source.nodes) if node.op == PREPROCESS_OP for x in node.reads}
    listed, by_name = [], dict[str | None, NodeRecord]()
    for place, node in enumerate(source.nodes):
        tensors = [*node.gives, *(x for x in node.reads if x in source.values and source.values[x].is_constant)]
        values = [source.values[x] for x in tensors if x in source.values]
        size = sum(example_of(x.size) * x.dtype.itemsize for x in values)
        reads = list(dict.fromkeys(places[x] for x in node.reads if places.get(x, place) != place))
        listed.append(record := NodeRecord(name=node.name, op=node.op, reads=reads, bytes=size))
        by_name.setdefault(node.name, record)
    nobody = NodeRecord(name="", op="", reads=[])

    def record_of(name: str) -> NodeRecord:
        return by_name.get(holder_of(name, by_name), nobody)

    module = whole.for_target if whole.decoder else whole.module  # A decoder's work is that of its last entry, decode.
    for op in list(module.entries.values())[-1].all_ops if module else ():
        if (work := ops.multiply_adds(op)) is not None and op.origins:
            record_of(op.origins[0].node).multiply_adds += example_of(work)

    became: dict[int, Counter[str]] = defaultdict(Counter)
    code = [(f"{x.name} ({x.kernel})", x.nodes) for x in report.kernels] or whole.recorder.code
    for name, origins in code:
        for record in {id(x): x for x in map(record_of, origins)}.values():
            became[id(record)][name] += 1
    for kernel in report.kernels:
        record = record_of(kernel.credited_to or "")
        costs = {
            "packets": kernel.packets,
            "bytes_moved": kernel.bytes_moved,
            "launches": 1 if report.device_use else None,
        }
        for key, cost in costs.items():
            if cost is not None:
                setattr(record, key, (getattr(record, key) or 0) + cost)

    for record in listed if code else ():
        record.became = dict(became[id(by_name[record.name])])
        record.route = ("kernel" if report.kernels else "ops") if record.became else "folded"
    for quantized in report.quantized_ops:
        record_of(quantized.node).route = quantized.route
    shared = {record.name for record in listed if by_name[record.name] is not record}
    for found in report.errors if report.verification.status == "skipped" else ():
        # Several ops of an MLIR module may have one location.
        alike = [x for x in listed if (x.name, x.op) == (found.node, found.op)] if found.node in shared else []
        for record in alike or [record_of(found.node or "")]:
            record.route = "refused"
    return NodeList(nodes=listed)
