"""Exports the models of `benchmarks.models` with both of PyTorch's ONNX exporters, each with real sample inputs.

Run it in an environment of its own, with timm, transformers, onnxscript, and torch and torchvision of one build
(PyPI's torchvision doesn't load beside a CPU build of torch):

    python benchmarks/export_models.py FOLDER [NAME]... [--small]

With --small, the same weights take inputs that are small enough for the Hexagon emulator.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import torchvision
import transformers
from torch import nn

SMALL = "--small" in sys.argv
TEXT = "A converter that runs every artifact before it hands it over can be trusted with a model."


class Calling(nn.Module):
    """Gives a model flat arguments and results."""

    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *arguments):
        return self.call(self.model, *arguments)


def picture(side):
    """Returns a random image that is smooth, as photographs are."""
    side = 32 if SMALL else side
    return nn.functional.interpolate(torch.randn(1, 3, 14, 14), side, mode="bicubic").contiguous()


def classifier(name):
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    if SMALL and "vit" in name:  # The first of its position embeddings, for two by two patches.
        embeddings = model.vit.embeddings
        embeddings.position_embeddings = nn.Parameter(embeddings.position_embeddings[:, :5])
        embeddings.image_size = embeddings.patch_embeddings.image_size = (32, 32)
    return Calling(model, lambda model, image: model(image).logits), {"image": picture(224)}


def distilbert():
    name = "distilbert/distilbert-base-uncased"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        TEXT, padding="max_length", max_length=32, return_tensors="pt"
    )
    model = Calling(transformers.AutoModel.from_pretrained(name), lambda model, *both: model(*both).last_hidden_state)
    return model, {key: tokens[key][:, : 3 if SMALL else None] for key in ("input_ids", "attention_mask")}


def distilgpt2():
    """Returns one decoding step of DistilGPT-2."""
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids

    def flat(cache):
        return [part for layer in cache.layers for part in (layer.keys, layer.values)]

    def step(model, token, mask, *past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = model(token, past_key_values=cache, attention_mask=mask, use_cache=True)
        return result.logits, *flat(result.past_key_values)

    past = flat(model(ids[:, :-1], use_cache=True).past_key_values)
    inputs = {"input_ids": ids[:, -1:].clone(), "attention_mask": torch.ones_like(ids)}
    return Calling(model, step), inputs | {f"past_{number}": part.contiguous() for number, part in enumerate(past)}


def whisper():
    name, seconds = "openai/whisper-tiny", np.arange(480_000) / 16_000
    sound = np.sin(2 * np.pi * (200 + 60 * seconds) * seconds) * np.sin(3 * seconds) ** 2
    features = transformers.AutoFeatureExtractor.from_pretrained(name)(sound, sampling_rate=16_000, return_tensors="pt")
    encoder = transformers.WhisperModel.from_pretrained(name).encoder
    if SMALL:
        encoder.config.max_source_positions = 8
        encoder.embed_positions = nn.Embedding.from_pretrained(encoder.embed_positions.weight[:8])
        features["input_features"] = features.input_features[..., 100:116].contiguous()
    return Calling(encoder, lambda model, x: model(x).last_hidden_state), {"features": features.input_features}


def detr():
    def detect(model, image):
        result = model(image)
        return result.logits, result.pred_boxes

    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    if SMALL:  # Its hundred queries cost the same for any image.
        model.config.num_queries, queries = 4, model.model.query_position_embeddings.weight
        model.model.query_position_embeddings = nn.Embedding.from_pretrained(queries[:4])
    return Calling(model, detect), {"image": picture(256)}


def with_statistics(model, side):
    """Fills the batch norms' running statistics, which keeps a random network's signal from fading."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    model.train()(torch.cat([picture(side) for _ in range(8)]))
    return model, {"image": picture(side)}


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64, 128)):
        super().__init__()

        def block(inputs, outputs):
            convs = [nn.Conv2d(n, outputs, 3, padding=1) for n in (inputs, outputs)]
            return nn.Sequential(*(layer for conv in convs for layer in (conv, nn.BatchNorm2d(outputs), nn.ReLU())))

        self.down = nn.ModuleList(block(a, b) for a, b in zip((3, *widths), widths, strict=False))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.merge = nn.ModuleList(block(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        skips = []
        for level, down in enumerate(self.down):
            skips.append(x := down(nn.functional.max_pool2d(x, 2) if level else x))
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([skip, up(x)], 1))
        return self.head(x)


def lstm():
    def run(model, x):
        outputs, (hidden, cell) = model(x)
        return outputs, hidden, cell

    model = nn.LSTM(40, 128, num_layers=2, batch_first=True, bidirectional=True)
    return Calling(model, run), {"frames": torch.randn(1, 40 if SMALL else 200, 40)}


MODELS = {
    "resnet50": lambda: classifier("microsoft/resnet-50"),
    "vit": lambda: classifier("google/vit-base-patch16-224"),
    "distilbert": distilbert,
    "distilgpt2": distilgpt2,
    "whisper": whisper,
    "detr": detr,
    "mobilenetv3": lambda: with_statistics(torchvision.models.mobilenet_v3_small(), 224),
    "unet": lambda: with_statistics(UNet(), 128),
    "lstm": lstm,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for name in [name for name in sys.argv[2:] if name != "--small"] or MODELS:
        torch.manual_seed(0)
        with torch.no_grad():
            model, inputs = MODELS[name]()
            np.savez(folder / f"{name}.npz", **{key: x.numpy() for key, x in inputs.items()})
            for exporter, dynamo in (("torchscript", False), ("dynamo", True)):
                path, arguments = folder / f"{name}.{exporter}.onnx", tuple(inputs.values())
                torch.onnx.export(model.eval(), arguments, path, dynamo=dynamo, input_names=list(inputs), verbose=False)
                print(path, flush=True)
