"""Small whole networks."""

from tests.converters.importers.tflite.cases import filters, grid
from tests.support.tflite import FLOAT, RELU, VALID, Tflite


def classifier(path, dtype="int8", float_edges=False):
    """Builds a small network in the form in which TensorFlow's converter writes a MobileNet."""
    net = Tflite(3)
    x = net.input("image", [1, 12, 12, 3], FLOAT if float_edges else grid(net, dtype))
    if float_edges:
        x = net.op("QUANTIZE", x, out=grid(net, dtype), name="stored")
    settings = {"strideH": 1, "strideW": 1, "fusedActivationFunction": RELU}
    x = net.op("CONV_2D", x, *filters(net, x, (8, 3, 3, 3)), out=grid(net, dtype, 8), name="stem", **settings)
    operands = filters(net, x, (1, 3, 3, 8), axis=3)
    y = net.op(
        "DEPTHWISE_CONV_2D", x, *operands, out=grid(net, dtype, 8), name="spatial", depthMultiplier=1, **settings
    )
    x = net.op("ADD", x, y, out=grid(net, dtype, 12), name="joined")
    window = {"padding": VALID, "strideH": 6, "strideW": 6, "filterHeight": 6, "filterWidth": 6}
    x = net.op("AVERAGE_POOL_2D", x, name="pooled", **window)
    operands = filters(net, x, (5, 32), per_channel=False)
    x = net.op("FULLY_CONNECTED", x, *operands, out=grid(net, dtype, 16), name="logits")
    if float_edges:
        x = net.op("DEQUANTIZE", x, out=FLOAT, name="scores")
    return net, net.save(path, x)
