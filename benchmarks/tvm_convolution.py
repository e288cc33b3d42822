"""Writes Apache TVM's Hexagon code for one 3×3 convolution, as two object files. Run with a Python that has TVM.

The input comes padded and the output stays int32, so TVM is spared the padding and requantization that ours does.
"""

import sys
from pathlib import Path

import tvm
from tvm import te
from tvm.s_tir import Schedule


def convolution(side: int, channels: int):
    image = te.placeholder((side + 2, side + 2, channels), "int8", "image")
    weights = te.placeholder((3, 3, channels, channels), "int8", "weights")
    ky, kx, depth = (te.reduce_axis((0, size)) for size in (3, 3, channels))

    def element(y, x, channel):
        product = image[y + ky, x + kx, depth].astype("int32") * weights[ky, kx, depth, channel].astype("int32")
        return te.sum(product, axis=[ky, kx, depth])

    return te.create_prim_func([image, weights, te.compute((side, side, channels), element, "sums")])


def vectorized(function):
    """Schedules a register tile of 4 pixels by 128 channels. TVM 0.27's `tensorize` crashes on its own vrmpy."""
    schedule = Schedule(function)
    block = schedule.get_sblock("sums")
    y, x, channel, ky, kx, depth = schedule.get_loops(block)
    tile, pixel = schedule.split(x, [None, 4])
    chunk, lane = schedule.split(channel, [None, 128])
    schedule.reorder(chunk, y, tile, ky, kx, depth, pixel, lane)
    schedule.unroll(pixel)
    schedule.vectorize(lane)
    schedule.decompose_reduction(block, ky)
    return schedule.mod["main"]


def main(folder: Path, side: int, channels: int) -> None:
    target = tvm.target.Target(
        {"kind": "llvm", "mtriple": "hexagon", "mcpu": "hexagonv66", "mattr": ["+hvxv66", "+hvx-length128b"]}
    )
    plain = convolution(side, channels)
    for name, function in (("default", plain), ("vectorized", vectorized(plain))):
        with tvm.transform.PassContext(opt_level=3, config={"tirx.disable_assert": True}):
            tvm.tirx.build(function.with_attr("global_symbol", "convolution"), target).write_to_file(
                str(folder / f"{name}.o")
            )
    print(tvm.__version__)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
