"""Whole networks: ResNet-18 with timm's weights, all-MiniLM-L6-v2, and a seeded depthwise network."""

from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from tests.support.models import Net

MINILM_DIMS = {"batch_size": 1, "sequence_length": 128}


def minilm(file="model.onnx"):
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"))


def resnet18(path, size=224):
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    net = Net(opset=17)

    def conv_bn(x, conv, norm, stride):
        filters = weights[f"{conv}.weight"]
        x = net.Conv(x, filters, name=conv, strides=[stride] * 2, pads=[filters.shape[-1] // 2] * 4)
        statistics = (weights[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var"))
        return net.BatchNormalization(x, *statistics, name=norm)

    x = net.Relu(conv_bn(net.input("image", [1, 3, size, size]), "conv1", "bn1", 2))
    x = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = net.Relu(conv_bn(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1))
        y = conv_bn(y, f"{block}.conv2", f"{block}.bn2", 1)
        x = net.Relu(net.Add(y, conv_bn(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x))
    x = net.Flatten(net.GlobalAveragePool(x))
    net.Gemm(x, weights["fc.weight"], weights["fc.bias"], name="fc", transB=1, outputs=["logits"])
    return net.save(path, ("logits", np.float32, [1, 1000]))


def depthwise_network(path, size=96):
    """Inverted residual blocks as in MobileNetV2, with a hard-swish and a squeeze-and-excite gate."""
    net, random = Net(opset=17), np.random.default_rng(1)

    def conv(x, inputs, outputs, kernel=1, stride=1, groups=1, gain=2.0):
        shape = (outputs, inputs // groups, kernel, kernel)
        filters = random.normal(0, np.sqrt(gain / np.prod(shape[1:])), shape).astype(np.float32)
        bias = random.normal(0, 0.1, outputs).astype(np.float32)
        return net.Conv(x, filters, bias, strides=[stride] * 2, pads=[kernel // 2] * 4, group=groups)

    def relu6(x):
        return net.Clip(x, np.float32(0), np.float32(6))

    x, channels = net.HardSwish(conv(net.input("image", [1, 3, size, size]), 3, 16, 3, 2)), 16
    for outputs, kernel, stride in [(24, 3, 2), (24, 3, 1), (40, 5, 2), (40, 3, 1), (64, 3, 2), (64, 3, 1)]:
        wide = channels * 4
        y = relu6(conv(relu6(conv(x, channels, wide)), wide, wide, kernel, stride, groups=wide))
        if kernel == 5:
            y = net.Mul(y, net.Sigmoid(conv(net.Relu(conv(net.GlobalAveragePool(y), wide, 24)), 24, wide)))
        y = conv(y, wide, outputs, gain=1.0)
        x, channels = net.Add(x, y) if stride == 1 else y, outputs
    x = net.Flatten(net.GlobalAveragePool(relu6(conv(x, channels, 256))))
    net.Gemm(x, random.normal(0, 0.06, (100, 256)).astype(np.float32), transB=1, outputs=["logits"])
    return net.save(path, ("logits", np.float32, [1, 100]))
