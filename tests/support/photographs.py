"""Pictures for tests, and small classifiers that take them."""

import numpy as np
from PIL import Image

from tests.support.models import Net, floats

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
COLOURS = {"blue": (30, 40, 220), "green": (40, 200, 50), "red": (220, 40, 30)}
RGBA = {"image": {"pixels": "rgba", "mean": MEAN, "std": STD}}


def picture(seed=0, width=64, height=48, colour=(128, 128, 128), contrast=100):
    """Returns smooth blotches around a colour, which survive JPEG as a photograph does."""
    coarse = np.random.default_rng(seed).uniform(-contrast, contrast, (4, 5, 3)) + colour
    return Image.fromarray(coarse.clip(0, 255).astype(np.uint8)).resize((width, height), Image.BICUBIC)


def folder_by_colour(folder, each=4, names=tuple(COLOURS)):
    for number, (name, colour) in enumerate(zip(names, COLOURS.values(), strict=False)):
        (folder / name).mkdir(parents=True)
        for n in range(each):
            picture(100 * number + n, colour=colour, contrast=50).save(folder / name / f"IMG_{n}.JPG")
    return folder


def normalized(rgb, mean=MEAN, std=STD):
    """Takes [height, width, channels] from 0 to 255, and returns a batch of one with its channels first."""
    return np.float32((np.asarray(rgb) / 255 - mean) / std).transpose(2, 0, 1)[None]


def convolution(path, shape=(1, 3, 32, 32), channels=3, pad=1):
    net = Net()
    y = net.Conv(net.input("image", list(shape)), floats(8, channels, 3, 3) / 4, floats(8), pads=[pad] * 4, name="stem")
    return net.save(path, net.Conv(net.Relu(y), floats(4, 8, 1, 1), name="last", outputs=["y"]))


def colour_classifier(path, batch=1, further_layers=0):
    """Its three classes are those of COLOURS, in that order."""
    net, filters = Net(), floats(8, 3, 3, 3) / 100
    filters[:3, :, 1, 1] += np.eye(3, dtype=np.float32)[::-1]
    x = net.Relu(net.Conv(net.input("image", [batch, 3, 32, 32]), filters, pads=[1] * 4, name="stem"))
    for number in range(further_layers):
        mixing = floats(8, 8, 3, 3, seed=number) / 200
        x = net.Add(x, net.Conv(x, mixing, pads=[1] * 4, name=f"added{number}"))
    pooled = net.Flatten(net.GlobalAveragePool(x, name="pool"))
    return net.save(path, net.Gemm(pooled, np.eye(8, 3, dtype=np.float32), name="head", outputs=["logits"]))
