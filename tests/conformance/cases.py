"""The onnx package's operator tests, made ready to convert."""

import re
import shutil
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import converters
from converters.ir.types import DTYPES
from tests.conformance.comparison import difference
from tests.support.checks import onnx_runtime

# Operands that decide a shape, an axis or a type become constants. Data stays a run-time input.
FROZEN = {
    "AffineGrid": [1], "BlackmanWindow": [0], "CastLike": [1], "CenterCropPad": [1], "Col2Im": [1, 2],
    "ConstantOfShape": [0],
    "CumProd": [1], "CumSum": [1], "DFT": [1, 2], "Dropout": [1, 2], "Expand": [1], "HammingWindow": [0],
    "HannWindow": [0], "Loop": [0, 1], "MaxUnpool": [2], "MelWeightMatrix": [0, 1], "OneHot": [1], "Pad": [1, 3],
    "Range": [0, 1, 2], "Reshape": [1], "Resize": [1, 2, 3], "STFT": [1, 3], "Slice": [1, 2, 3, 4], "Split": [1],
    "Squeeze": [1], "Tile": [1], "TopK": [1], "Unsqueeze": [1], "Upsample": [1],
}  # fmt: skip
INELIGIBLE = {"Bernoulli", "RandomUniformLike", "ImageDecoder"}


def _saturating_product(model, feeds):
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = (array.astype(float) for array in feeds.values())
    steps = np.rint(((a - a_zero) * a_scale) @ ((b - b_zero) * b_scale) / scale) + zero
    return {"y": np.clip(steps, -128, 127).astype(np.int8)}


# Cases whose stored outputs contradict the standard's text: why, and what gives the right ones.
DISPUTED = {
    r"test_resize_downsample_scales_(linear|cubic)_align_corners": (
        "they divide by the length before it is rounded",
        onnx_runtime,
    ),
    r"test_maxunpool_export_with_output_shape": ("its indices don't count in `output_shape`", onnx_runtime),
    r"test_attention_.*_qk_matmul_(bias.*|softcap)": ("they are from before the errata of onnx 1.22", onnx_runtime),
    r"test_qlinearmatmul_[23]D_int8_float(16|32)": ("they wrap where the standard saturates", _saturating_product),
}


@dataclass
class Case:
    name: str
    op: str
    model: onnx.ModelProto
    inputs: dict
    outputs: dict


def _stored_arrays(test, side, infos):
    """Returns None unless all of a case's inputs, or all of its outputs, are tensors of types that are converted."""
    if not all(info.type.HasField("tensor_type") for info in infos):
        return None
    paths = (Path(test.model_dir, f"test_data_set_0/{side}_{number}.pb") for number in range(len(infos)))
    arrays = [numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]
    return arrays if all(array.dtype in DTYPES for array in arrays) else None


def _prepare(test):
    model = onnx.load(Path(test.model_dir, "model.onnx"))
    graph, node = model.graph, model.graph.node[-1]
    is_random = node.op_type == "Dropout" and "training" in test.name and "zero_ratio" not in test.name
    if "_expanded" in test.name or node.domain or node.op_type in INELIGIBLE or is_random:
        return None
    inputs, outputs = _stored_arrays(test, "input", graph.input), _stored_arrays(test, "output", graph.output)
    if inputs is None or outputs is None or any(entry.domain for entry in model.opset_import):
        return None
    feeds = {info.name: array for info, array in zip(graph.input, inputs, strict=True)}
    positions = [1] if node.op_type.startswith("Reduce") else FROZEN.get(node.op_type, [])
    for name in {node.input[i] for i in positions if i < len(node.input)} & feeds.keys():
        graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))
    expected = {info.name: array for info, array in zip(graph.output, outputs, strict=True)}
    for pattern, (_, right_outputs) in DISPUTED.items():
        if re.fullmatch(pattern, test.name):
            expected = right_outputs(model, feeds)
    return Case(test.name, node.op_type, model, feeds, expected)


@cache
def all_cases():
    return [case for test in sorted(load_model_tests(kind="node"), key=lambda x: x.name) if (case := _prepare(test))]


def run_case(case, target, folder, **options):
    """Runs the delivered artifact against the stored outputs. Returns "passed", "refused" or "wrong", and why."""
    onnx.save(case.model, folder / "case.onnx")
    shutil.rmtree(folder / "out", ignore_errors=True)  # A failure would leave the last case's bundle there.
    report = converters.convert(folder / "case.onnx", target, folder / "out", inputs=case.inputs, **options)
    unexpected = [d for d in report.errors if d.code in ("internal_error", "artifact_rejected")]
    if unexpected:
        return "wrong", unexpected[0].message
    if report.is_unverified:  # The stored outputs stand in for a runtime that can't run the case.
        report.diagnostics = []
    elif report.status == "failed" and report.verification.status != "failed":
        return "refused", report.errors[0].reason
    in_half = options.get("backend") == "qnn"
    beyond = [found for found in report.diagnostics if found.code == "unrepresentable_value" and found.node]
    if in_half and report.errors and beyond:
        return "refused", beyond[0].reason
    actual = converters.run(folder / "out", case.inputs)
    if wrong := difference(actual, case.outputs, case.inputs, has_float64=target == "stablehlo", in_half=in_half):
        is_noise = any(output.explained_by == "precision" for output in report.verification.outputs)
        if in_half and not report.errors and (report.verification.status == "passed" or is_noise):
            return "refused", "it is within the rounding noise of float16, but not within the tolerance."
        return "wrong", wrong
    return ("wrong", f"right, but: {report.errors[0].message}") if report.errors else ("passed", "")


def run_case_with_open_dimensions(case, folder, are_bounded=False):
    """Opens every dimension above 1, with one name for equal sizes. Verification then runs other sizes too."""
    (model := onnx.ModelProto()).CopyFrom(case.model)
    bounds = {}
    for info in model.graph.input:
        for dim in info.type.tensor_type.shape.dim if info.name in case.inputs else ():
            if dim.dim_value > 1:
                bounds[name := f"n{dim.dim_value}"] = dim.dim_value + 2
                dim.dim_param = name
    for info in model.graph.output:
        info.type.tensor_type.ClearField("shape")
    if are_bounded:
        return run_case(replace(case, model=model), "tosa", folder, max_dims=bounds)
    return run_case(replace(case, model=model), "stablehlo", folder, dynamic=True)
