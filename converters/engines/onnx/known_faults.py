"""Lists the known departures of the two ONNX runtimes from the standard. Each entry has a test that shows it."""

import onnx

from converters.engines.reference import RuntimeFault
from converters.formats.onnx.loading import all_graphs, domain_of
from converters.formats.onnx.ordering import node_names


def _standard_nodes(model: onnx.ModelProto) -> list[tuple[str, onnx.NodeProto]]:
    bodies = [*(graph.node for graph in all_graphs(model)), *(function.node for function in model.functions)]
    named = [pair for body in bodies for pair in zip(node_names(body), body, strict=True)]
    return [(name, node) for name, node in named if not domain_of(node.domain)]


def _is_dilated_pool_with_same_padding(node: onnx.NodeProto) -> bool:
    if node.op_type not in ("AveragePool", "LpPool", "MaxPool"):
        return False
    pads_itself = any(x.name == "auto_pad" and x.s.startswith(b"SAME") for x in node.attribute)
    return pads_itself and any(x.name == "dilations" and max(x.ints, default=1) > 1 for x in node.attribute)


def faults_of_onnx_runtime(model: onnx.ModelProto) -> list[RuntimeFault]:
    what = "it leaves the dilations out when it works out SAME padding"
    source = "ComputeSizePadDilations in onnxruntime/core/providers/cpu/nn/pool_attributes.h"
    remedy = "State the node's `pads` in place of `auto_pad`, and all runtimes agree."
    pools = [name for name, node in _standard_nodes(model) if _is_dilated_pool_with_same_padding(node)]
    return [RuntimeFault(name, what, source, remedy) for name in pools]


def faults_of_evaluator(model: onnx.ModelProto) -> list[RuntimeFault]:
    what, source = "its Attention is from before the standard's errata", "pull requests 7867 and 8068 of onnx/onnx"
    return [RuntimeFault(name, what, source) for name, node in _standard_nodes(model) if node.op_type == "Attention"]
