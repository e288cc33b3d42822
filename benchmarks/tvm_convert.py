"""ONNX to Hexagon or Adreno code with Apache TVM's default pipelines. Run with a Python that has TVM and onnx.

    python tvm_convert.py MODEL hexagon|adreno OUT

It prints each step that it has finished, so a failure shows how far it got.
"""

import sys
from pathlib import Path

import onnx
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

TARGETS = {
    "hexagon": tvm.target.Target(
        {"kind": "llvm", "mtriple": "hexagon", "mcpu": "hexagonv68", "mattr": ["+hvxv68", "+hvx-length128b"]}
    ),
    "adreno": tvm.target.Target("qcom/adreno-opencl", host={"kind": "llvm", "mtriple": "aarch64-linux-android"}),
}


def main(model: str, name: str, out: Path) -> None:
    target = TARGETS[name]
    module = from_onnx(onnx.load(model))
    print("imported", flush=True)
    with target:
        module = relax.transform.DecomposeOpsForInference()(module)
        built = tvm.compile(module, target, relax_pipeline=relax.get_default_pipeline(target))
    print("compiled", flush=True)
    built.export_library(str(out / "model.tar"))  # Objects and weights. Linking them takes the vendor's SDK.
    print("written", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
