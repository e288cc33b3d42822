"""Why an operator has no importer, and what its user can do."""

from converters.diagnostics import NodeError
from converters.importers.onnx.schemas import find_schema

_DATA_DEPENDENT_SHAPE = {"NonZero", "NonMaxSuppression", "Unique", "Compress"}
_RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial"}
_CUT = 'Cut the model before it with the option "cut_outputs", and do this step in the application.'


def refusal_for(domain: str, name: str, opset: int) -> NodeError:
    if domain:
        hint = "Export the model with standard operators, or include the operator's ONNX function."
        return NodeError(f"the operator {domain}.{name} is not supported", hint)
    if find_schema(name, opset) is None:
        return NodeError(f"ONNX opset {opset} has no such operator", "Check the model's opset and the node's domain.")
    if name in _DATA_DEPENDENT_SHAPE:
        return NodeError("its output shape depends on data, and artifacts have static shapes", _CUT)
    if name in _RANDOM:
        return NodeError("its result is random, so it can't be verified", "Pass the random values in as an input.")
    return NodeError("this operator is not supported", f"Express it with supported operators. Or: {_CUT}")
