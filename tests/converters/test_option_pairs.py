"""Every pair of options, sources and targets verifies, or is refused as docs/usage.md says.

The options come from the targets' schemas, so a new one is tested as soon as it exists.
"""

import itertools
import re
import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import pytest

import converters
from converters.importers.formats import FORMATS
from converters.pipeline.recheck import recheck
from converters.targets import TARGETS
from converters.targets.hexagon.chips import CHIPS
from tests.support import one_network
from tests.support.checks import assert_verified, codes, snr_db
from tests.support.covering import Space
from tests.support.decoders import decoder, runtime_logits
from tests.support.marks import extended
from tests.support.models import floats
from tests.support.one_network import SIZES, WIDTH

GIVEN = "given"  # The value of an option whose schema lists none. `Job` has a method of that name, which makes one up.
BOUND, PROMPT = 7, [5, 99, 0, 17, 17, 42, 3]
NEEDS_MESA = "arithmetic", "half"
FOR_ENCODERS = "source_length"  # No model here has an encoder. language/test_encoder_decoders.py covers it.
MATRIX = floats(1, WIDTH, SIZES["k"]) / 4


def values_of(schema):
    """Returns the values of an option other than its default."""
    if schema.get("type") == "boolean":
        return [str(not schema["default"]).lower()]
    listed = [value for choice in schema.get("anyOf", [schema]) for value in choice.get("enum", ())]
    return [value for value in listed if value != schema["default"]] or [GIVEN]


def settings_by_target():
    schemas = {name: target.options.model_json_schema()["properties"] for name, target in TARGETS.items()}
    return {
        name: [(x, value) for x in own if x != FOR_ENCODERS for value in values_of(own[x])]
        for name, own in schemas.items()
    }


OPTIONS = settings_by_target()
SOURCES, TARGET_SETTINGS = [("source", x.name) for x in reversed(FORMATS)], [("target", x) for x in TARGETS]
SETTINGS = [*SOURCES, *TARGET_SETTINGS, *dict.fromkeys(itertools.chain(*OPTIONS.values()))]


def settings_in(text):
    found = []
    for name, _, value in (word.partition("=") for word in re.findall("`(.*?)`", text)):
        found += (matching := [x for x in SETTINGS if x[0] == name and value in ("", x[1])])
        assert matching, f"docs/usage.md names {name}={value}, which no target has."
    return found


def documented_refusals():
    """Returns the sets of settings that are refused together, and each setting with those of which it needs one."""
    page = (Path(__file__).parents[2] / "docs/usage.md").read_text()
    together, needing = [], []
    for subject, word, others in re.findall(r"^\| (`.*?) \| (with|without) (.*?) \|", page, re.MULTILINE):
        if word == "with":
            together += itertools.product(settings_in(subject), *map(settings_in, others.split(" and ")))
        else:
            needing += [(setting, settings_in(others)) for setting in settings_in(subject)]
    return together, needing


TOGETHER, NEEDING = documented_refusals()


def space_of(together, needing):
    needs = defaultdict(list)
    for setting in SETTINGS[len(SOURCES) + len(TARGETS) :]:
        needs[setting].append([("target", name) for name, own in OPTIONS.items() if setting in own])
    for setting, choices in needing:
        needs[setting].append(choices)
    return Space(SETTINGS, together, needs, [TARGET_SETTINGS, SOURCES])


def label(case):
    return "-".join(name if value == GIVEN else f"{name}={value}" for name, value in SETTINGS if (name, value) in case)


class Job:
    """Makes a model and options for a case, such that each option has something to act on."""

    def __init__(self, case, folder):
        self.chosen, self.folder = dict(case), folder
        self.source, self.target = self.chosen.pop("source"), self.chosen.pop("target")
        if "accelerator" in self.chosen:  # An Ethos-U55 or U65 has no product of two 16-bit activations.
            self.chosen["fixed_inputs"] = GIVEN
        self.is_decoder = "llm" in self.chosen and self.source == "onnx"
        self.rows = "hidden" if "cut_inputs" in self.chosen else "x"
        self.model = self._decoder() if self.is_decoder else self._network()
        self.options = {name: getattr(self, name)() if x == GIVEN else x for name, x in self.chosen.items()}

    def _network(self):
        opening = {"dims": "batch", "max_dims": "n", "dynamic": "n", "input_shapes": "k", "state": "state"}
        return one_network.WRITERS[self.source](self.folder, {opening.get(name) for name in self.chosen})

    def _decoder(self):
        """Gives it a node to cut off at each end, and an input to fix, where the case asks for that."""
        model = onnx.load(path := decoder(self.folder, style="written_out", bits=None, layers=1))
        graph, node = model.graph, onnx.helper.make_node
        if "cut_inputs" in self.chosen:
            graph.input[0].name = "signed_ids"
            graph.node.insert(0, node("Abs", ["signed_ids"], ["input_ids"]))
        if "fixed_inputs" in self.chosen:
            graph.input.append(onnx.helper.make_tensor_value_info("gain", onnx.TensorProto.FLOAT, []))
            graph.node[-1].output[0] = "plain"
            graph.node.append(node("Mul", ["plain", "gain"], ["logits"]))
        if "cut_outputs" in self.chosen:
            graph.node.append(node("Softmax", ["logits"], ["probabilities"]))
            graph.output[0].name = "probabilities"
        onnx.save(model, path)
        return path

    def _dimension(self, name):
        """Only ONNX names its dimensions. The others are named after their input and axis."""
        input = self.rows if self.source == "tflite" else "x"  # An MLIR module is bound first, and then cut.
        return name if self.source == "onnx" else f"{input}_{['batch', 'n'].index(name)}"

    def _chip(self):
        arch = self.chosen.get("arch", "v75")
        return next((chip for chip in CHIPS if chip.arch == arch and chip.has_float16), CHIPS[0])

    def dims(self):
        return {"b" if self.is_decoder else self._dimension("batch"): 1}

    def input_shapes(self):
        return {"matrix": list(MATRIX.shape)}

    def max_dims(self):
        return {self._dimension("n"): BOUND}

    def archive_member(self):
        with zipfile.ZipFile(self.folder / "models.zip", "w") as archive:
            archive.writestr("another.onnx", "")
            archive.write(self.model, self.model.name)
        return self.model.name

    def signature(self):
        return "serve"

    def cut_inputs(self):
        return ["input_ids" if self.is_decoder else "hidden"]

    def cut_outputs(self):
        kept = ["after"] if "state" in self.chosen else []
        return ["logits", "present.0.key", "present.0.value"] if self.is_decoder else ["y", *kept]

    def state(self):
        return {"after": "before"}

    def fixed_inputs(self):
        return {"gain": 1} if self.is_decoder else {"matrix": MATRIX.tolist()}

    def preprocess(self):
        """The rows are a gray image, whose one channel is the batch axis."""
        return {self.rows: {"pixels": "gray", "mean": 0.5, "std": 0.5, "channels_last": False}}

    def context_length(self):
        return 24

    def prefill_chunk(self):
        return 4

    def tolerance(self):
        return 0.02

    def diagnose_seconds(self):
        return 0

    def min_snr_db(self):
        return 8

    def max_kl(self):
        return 0.5

    def keep_float(self):
        return ["head" if self.is_decoder else "third"]

    def keep_16bit(self):
        return ["second"]

    def version(self):
        return "1.8.0"

    def prefix(self):
        return "net"

    def soc(self):
        return self._chip().name

    def soc_model(self):
        return self._chip().number

    def emulation_seconds(self):
        return 0

    @property
    def upload(self):
        return self.folder / "models.zip" if "archive_member" in self.chosen else self.model

    def feeds(self, *leading, length=SIZES["n"]):
        if self.is_decoder:
            return {"input_ids": np.array([PROMPT])}
        rows = {self.rows: np.tanh(floats(*leading, 1, length, WIDTH))}
        if "preprocess" in self.chosen:
            rows = {self.rows: np.moveaxis(np.uint8((rows[self.rows] + 1) * 127.5), -3, -1)}
        return rows if "fixed_inputs" in self.chosen else rows | {"matrix": MATRIX}

    def convert(self):
        return converters.convert(self.upload, self.target, self.folder / "out", inputs=self.feeds(8), **self.options)

    def actual_and_expected(self):
        """Runs the bundle on inputs that it has not seen, and at another length if it takes one."""
        feeds = self.feeds(length=BOUND - 1 if self.chosen.keys() & {"max_dims", "dynamic"} else SIZES["n"])
        (actual,) = converters.run(self.folder / "out", feeds).values()
        if self.is_decoder:
            plain = decoder(self.folder / "plain", style="written_out", bits=None, layers=1)
            exact = self.folder / "out/model.quantized.onnx" if "quantize" in self.chosen else plain
            return actual, runtime_logits(exact, PROMPT)[None, -1:]
        rows = np.moveaxis(feeds[self.rows], -1, 0) / 127.5 - 1 if "preprocess" in self.chosen else feeds[self.rows]
        expected = one_network.results(rows, MATRIX, from_hidden=self.rows == "hidden")
        return actual, expected["y" if "cut_outputs" in self.chosen else "z"]


def accepted_cases():
    """`make test` runs the first case of each target and of QNN that needs no Mesa. The first cover the most pairs."""
    cases, seen = list(space_of(TOGETHER, NEEDING).covering_cases()), set()
    assert set().union(*cases) == set(SETTINGS)
    for number, case in enumerate(cases):
        route = dict(case)["target"], dict(case).get("backend")
        is_quick = route not in seen and NEEDS_MESA not in case
        yield (pytest.param if is_quick else extended)(case, id=f"{number}-{label(case)}")
        seen |= {route} if is_quick else set()


@pytest.mark.parametrize("case", list(accepted_cases()))
def test_settings_that_go_together(case, request, tmp_path):
    if NEEDS_MESA in case:
        request.getfixturevalue("mesa")
    job = Job(case, tmp_path)
    report = job.convert()
    assert report.status == "succeeded", [str(found) for found in report.diagnostics]
    assert_verified(recheck(job.upload, tmp_path / "out", tmp_path / "again") if "verify" in job.chosen else report)
    assert {"invalid_option", "not_explained", "verification_inconclusive"}.isdisjoint(codes(report, "warning"))
    assert (bool(report.layers), bool(report.quantization)) == ("per_layer" in job.chosen, "quantize" in job.chosen)
    actual, expected = job.actual_and_expected()
    is_half = not case.isdisjoint({("precision", "fp16"), ("arithmetic", "half"), ("backend", "qnn")})
    least_db = 22 if report.quantization and not job.is_decoder else 40 if is_half else 90
    assert actual.shape == expected.shape and snr_db(actual, expected) > least_db


def refused_cases():
    """Yields a case for each refusal in the table, with the settings at fault. It breaks no other rule if it can."""
    for group in TOGETHER:
        others = [x for x in TOGETHER if x != group]
        case = space_of(others, NEEDING).completed(frozenset(group)) or space_of([], []).completed(frozenset(group))
        yield pytest.param(case, group, id=label(group))
    for setting, choices in NEEDING:
        space = space_of(TOGETHER, [x for x in NEEDING if x != (setting, choices)])
        instead = [x for x in SETTINGS if x[0] == choices[0][0] and x not in choices]
        for case in dict.fromkeys(space.completed(frozenset({setting, x}), choices) for x in (setting, *instead)):
            yield pytest.param(case, [setting], id=f"{label(case)}-alone")


@pytest.mark.parametrize(("case", "at_fault"), list(refused_cases()))
def test_a_documented_refusal(case, at_fault, tmp_path):
    report = Job(case, tmp_path).convert()
    assert set(codes(report)) in ({"invalid_option"}, {"not_a_decoder"}, {"needs_float"}), report.diagnostics
    names = [name.replace("accelerator", "profile=int") for name, _ in at_fault]  # The one implies the other.
    assert any(name in f"{report.errors[0].message} {report.errors[0].hint}" for name in names), report.errors[0]
