"""Times ResNet-18 under tinygrad's JIT. benchmarks/adreno.py runs this in tinygrad's own environment."""

import sys
import time
from importlib.metadata import version

import numpy as np
from tinygrad import Device, Tensor, TinyJit
from tinygrad.nn.onnx import OnnxRunner

model, sample, runs = OnnxRunner(sys.argv[1]), np.load(sys.argv[2]), int(sys.argv[3])
image = sample["image"]
run = TinyJit(lambda x: model({"image": x})["logits"].realize())
seconds = []
for _ in range(runs + 3):  # The JIT captures in the first runs.
    start = time.perf_counter()
    logits = run(Tensor(image).realize()).numpy()
    seconds.append(time.perf_counter() - start)
np.testing.assert_allclose(logits, sample["logits"], atol=1e-3)
print(f"tinygrad {version('tinygrad')}: {min(seconds) * 1e3:.1f} ms on {Device[Device.DEFAULT].device_name}")
