"""Seeded random ONNX graphs of a few layers, on images whose width may stay open."""

from functools import partial
from typing import NamedTuple

import numpy as np

from tests.support.models import Net

HEIGHT, WIDTH = 6, 8


class Image(NamedTuple):
    name: str
    channels: int
    plane: int  # Images of one plane have the same height and width.


class RandomGraph:
    """Each method in LAYERS takes an image and returns one. Weights keep the values near a magnitude of 1."""

    def __init__(self, seed, open_width=False, wide_matmul=False):
        self.random, self.net, self._filters, self._resamplings = np.random.default_rng(seed), Net(), {}, 0
        self.dtype = self.choice(np.float32, np.float32, np.float32, np.float16)
        self.batch, channels = self.choice(1, 1, 2), self.choice(3, 4, 8, 32)
        shape = [self.batch, channels, HEIGHT, "width" if open_width else WIDTH]
        self.images = [Image(self.net.input("x", shape, self.dtype), channels, 0)]
        layers = [self.choice(*LAYERS) for _ in range(self.choice(2, 3, 4, 5))]
        layers.insert(self.choice(0, 1), self.choice(RandomGraph.conv, RandomGraph.matmul))  # Something to quantize.
        if wide_matmul:  # Weights are packed only in whole blocks.
            at = self.random.integers(len(layers))
            layers[at:at] = [partial(RandomGraph.matmul, channels=self.choice(32, 40, 80))] * 2
        for layer in layers:
            self.images.append(layer(self, self.images[-1]))
        outputs = [self.choice(self.head, *[lambda x: x.name] * 2)(self.images[-1]), self.choice(*self.images[1:]).name]
        self.model = self.net.model(*dict.fromkeys(outputs[: self.choice(1, 1, 2)]))

    def samples(self, count, width=WIDTH):
        return self.normal(count, self.batch, self.images[0].channels, HEIGHT, width)

    def choice(self, *options):
        return options[self.random.integers(len(options))]

    def normal(self, *shape, scale=1.0):
        return (self.random.standard_normal(shape) * scale).astype(self.dtype)

    def factors(self, *shape):
        return self.random.uniform(0.5, 1.5, shape).astype(self.dtype)

    def filters(self, *shape, axis=0):
        """Returns weights with output channels along `axis`. Some are shared, and some have a dead or faint channel."""
        if (shape, axis) not in self._filters or self.choice(True, False):
            data = self.normal(*shape, scale=(np.prod(shape) / shape[axis]) ** -0.5)
            np.moveaxis(data, axis, 0)[1] *= self.choice(1, 1, 1, 0, 1e-4)
            self._filters[shape, axis] = self.net.weight(data)
        return self._filters[shape, axis]

    def resampled(self, name, channels):
        self._resamplings += 1
        return Image(name, channels, self._resamplings)

    def conv(self, x):
        groups, size, dilation = self.choice(1, 1, x.channels), self.choice(1, 3, 3), self.choice(1, 1, 2)
        channels = x.channels if groups > 1 else self.choice(x.channels, 4, 6, 16)
        stride = self.choice(1, 1, 2) if self._resamplings < 2 else 1
        weights = self.filters(channels, x.channels // groups, size, size)
        bias = self.choice([], [self.normal(channels, scale=0.5)])
        window = {"pads": [size // 2 * dilation] * 4, "strides": [stride] * 2, "dilations": [dilation] * 2}
        y = self.net.Conv(x.name, weights, *bias, group=groups, **window)
        return Image(y, channels, x.plane) if stride == 1 else self.resampled(y, channels)

    def conv_transpose(self, x):
        if self._resamplings >= 2:
            return self.conv(x)
        weights = self.filters(x.channels, 4, 2, 2, axis=1)
        return self.resampled(self.net.ConvTranspose(x.name, weights, self.normal(4, scale=0.5), strides=[2, 2]), 4)

    def _channels_last(self, x, layer, channels):
        y = layer(self.net.Transpose(x.name, perm=[0, 2, 3, 1]))
        return Image(self.net.Transpose(y, perm=[0, 3, 1, 2]), channels, x.plane)

    def matmul(self, x, channels=None):
        channels = channels or self.choice(x.channels, 5, 32, 40)

        def layer(rows):
            y = self.net.MatMul(rows, self.filters(x.channels, channels, axis=1))
            return self.net.Add(y, self.normal(channels, scale=0.5)) if self.choice(True, False) else y

        return self._channels_last(x, layer, channels)

    def attention(self, x):
        def layer(rows):
            scores = self.net.MatMul(rows, self.net.Transpose(rows, perm=[0, 1, 3, 2]))
            return self.net.MatMul(self.net.Softmax(self.net.Mul(scores, self.dtype(1 / x.channels))), rows)

        return self._channels_last(x, layer, x.channels)

    def twins(self, x):
        """Applies one set of filters twice, each time with its own batch norm."""
        weights = self.filters(4, x.channels, 1, 1)
        branches = (x.name, self.net.Relu(x.name))
        a, b = (self.batch_norm(Image(self.net.Conv(y, weights), 4, x.plane)) for y in branches)
        return a._replace(name=self.net.Add(a.name, b.name))

    def batch_norm(self, x):
        scale, variance, offset, mean = *self.factors(2, x.channels), *self.normal(2, x.channels, scale=0.3)
        return x._replace(name=self.net.BatchNormalization(x.name, scale, offset, mean, variance))

    def norm(self, x):
        """The large epsilon keeps the norm of a dead channel from amplifying rounding noise."""
        affine = self.factors(x.channels), self.normal(x.channels, scale=0.3)
        if self.choice(True, False):
            return x._replace(name=self.net.InstanceNormalization(x.name, *affine, epsilon=0.05))
        return self._channels_last(x, lambda rows: self.net.LayerNormalization(rows, *affine, epsilon=0.05), x.channels)

    def pool(self, x):
        stride = self.choice(1, 2) if self._resamplings < 2 else 1
        kind = self.choice(self.net.MaxPool, self.net.AveragePool)
        y = kind(x.name, kernel_shape=[3, 3], pads=[1] * 4, strides=[stride] * 2)
        return x._replace(name=y) if stride == 1 else self.resampled(y, x.channels)

    def resize(self, x):
        if self._resamplings >= 2:
            return self.pool(x)
        scales, mode = np.float32([1, 1, self.choice(1, 2, 3), 2]), self.choice("nearest", "linear", "linear")
        return self.resampled(self.net.Resize(x.name, "", scales, mode=mode), x.channels)

    def activation(self, x):
        net, number = self.net, self.dtype
        curves = [net.Relu, net.Sigmoid, net.Tanh, net.Gelu, net.HardSwish, net.LeakyRelu, net.Elu, net.Abs]
        curves += [
            lambda y: net.Clip(y, number(self.choice(0, -1)), number(self.choice(1, 6))),
            lambda y: net.Mul(y, net.Sigmoid(y)),
            lambda y: net.PRelu(y, self.normal(x.channels, 1, 1, scale=0.3)),
            lambda y: net.Softmax(y, axis=1),
        ]
        return x._replace(name=self.choice(*curves)(x.name))

    def arithmetic(self, x):
        alike = [y.name for y in self.images[:-1] if y[1:] == x[1:]]
        other = self.choice(*alike, *alike, self.factors(x.channels, 1, 1), self.factors())
        kind = self.choice(self.net.Add, self.net.Sub, self.net.Mul, self.net.Max)
        return x._replace(name=kind(x.name, other))

    def gate(self, x):
        means = self.net.GlobalAveragePool(x.name)
        scores = self.net.Conv(means, self.filters(x.channels, x.channels, 1, 1))
        return x._replace(name=self.net.Mul(x.name, self.net.Sigmoid(scores)))

    def concat(self, x):
        other = self.choice(*(y for y in self.images if y.plane == x.plane))
        return Image(self.net.Concat(x.name, other.name, axis=1), x.channels + other.channels, x.plane)

    def slice(self, x):
        start, step = self.choice(0, 1), self.choice(1, 2)
        if (channels := len(range(start, x.channels, step))) < 3:
            return self.pad(x)
        return Image(self.net.Slice(x.name, [start], [x.channels], [1], [step]), channels, x.plane)

    def pad(self, x):
        value = self.dtype(self.choice(0, 0, 0.5))
        if self.choice(True, False):
            return self.resampled(self.net.Pad(x.name, [0, 0, 1, 0, 0, 0, 1, 2], value), x.channels)
        before, after = self.choice(0, 0, 1), self.choice(1, 4, -x.channels % 32)
        y = self.net.Pad(x.name, [0, before, 0, 0, 0, after, 0, 0], value)
        return Image(y, before + x.channels + after, x.plane)

    def head(self, x):
        features = self.net.Flatten(self.choice(self.net.GlobalAveragePool, self.net.GlobalMaxPool)(x.name))
        return self.net.Gemm(features, self.filters(10, x.channels), self.normal(10, scale=0.5), transB=1)


_KINDS = "conv conv conv_transpose matmul matmul attention twins batch_norm norm pool resize activation activation"
LAYERS = [getattr(RandomGraph, name) for name in f"{_KINDS} activation arithmetic gate concat slice pad".split()]
