"""Measures on the user's samples how often the source and the artifact are right, and how often they agree."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from converters.diagnostics import Code, Diagnostic, warning
from converters.engines.bundle import Bundle, EntryCall
from converters.engines.reference import Arrays, Reference, digest_of
from converters.importers.bound_model import BoundModel
from converters.importers.samples.given import GivenSamples
from converters.importers.samples.labels import NoLabels, classes_of
from converters.ir import Array
from converters.ir.module import MAIN
from converters.report import Accuracy, DifferingSample, TopScores
from converters.verify.figures import Sums, class_axis
from converters.verify.judge import work_in

_SECONDS_WITH_LABELS = 120  # By the engine's estimate. Without labels, the artifact is not run beyond the check.
_MOST_BYTES = 1 << 24  # Of inputs and outputs at a time.
_MOST_DIFFERING = 12
_HOW_TO_LABEL = "Name each folder for its class or its number. labels.txt can list the classes, one to a line."

Runner = Callable[[Sequence[Arrays]], Sequence[Arrays]]


@dataclass(frozen=True)
class Contenders:
    source: Reference  # The upload, which is in float even if the artifact is quantized.
    model: BoundModel
    bundle: Bundle
    verified: Mapping[str, Arrays]  # The artifact's results in the check, by the digest of their inputs.
    quantized: Reference | None  # The model that the artifact was verified against, if that is not the upload.
    class_names: Sequence[str]


def _ranks(scores: Array, classes: Array) -> Array:
    """Returns how many classes come before the given one of each row. Among equals, the first wins, as in argmax."""
    own = np.take_along_axis(scores, classes[:, None], 1)
    before = ~(scores <= own) | ((scores == own) & (np.arange(scores.shape[1]) < classes[:, None]))
    return np.asarray(before.sum(1))


@dataclass
class _Tally:
    """Counts rows of scores. A label outside the classes, such as a segmentation's 255, leaves its row unlabelled."""

    rows: int = 0
    agreeing: int = 0
    labelled: int = 0
    right: Array = field(default_factory=lambda: np.zeros((2, 2)))  # [source or artifact, top-1 or top-5]

    def add(self, expected: Array, actual: Array, labels: Array | None) -> None:
        self.rows += len(expected)
        self.agreeing += int((expected.argmax(1) == actual.argmax(1)).sum())
        if labels is not None:
            self.labelled += int((known := (labels >= 0) & (labels < expected.shape[1])).sum())
            for side, scores in enumerate((expected, actual)):
                self.right[side] += (_ranks(scores[known], labels[known])[:, None] < [1, 5]).sum(0)

    def scores(self, side: int, classes: int) -> TopScores | None:
        top1, top5 = (round(float(count) / max(self.labelled, 1), 6) for count in self.right[side])
        return TopScores(top1=top1, top5=top5 if classes > 5 else None) if self.labelled else None


class AccuracyMeter:
    def __init__(self, contenders: Contenders, samples: Sequence[Arrays], given: GivenSamples) -> None:
        self._of, self._samples, self._given, self.notes = contenders, samples, given, list[Diagnostic]()
        self._names = given.class_names or contenders.class_names
        delivered = (x.name for x in contenders.bundle.manifest.outputs if x.name in contenders.model.source.outputs)
        self._outputs = {name: contenders.model.graph.outputs[name] for name in delivered}
        self._scored, self._axis = self._scores_output()
        shape = self._outputs[self._scored].static_shape if self._scored else ()
        self._classes = shape[self._axis] if shape else 0
        self._predictions = math.prod(shape) // max(self._classes, 1)  # In one sample.
        inputs = contenders.model.graph.inputs.values()
        is_batched = self._axis > 0 and all(x.shape[:1] == shape[:1] for x in inputs)
        self._batch = shape[0] if is_batched and not given.names else given.batch
        self._rows = len(given.names) or len(samples) * self._batch
        self._folder_of: dict[int, str] = {}
        self._labels, self._labelled_by = self._find_labels()

    def _scores_output(self) -> tuple[str | None, int]:
        """Finds the output with the classes' scores. Labels show that there is one, even if it holds integers."""
        outputs = {} if self._of.model.padding else self._outputs
        counts = len(self._names), len(set(self._given.folders))

        def likelihood(candidate: tuple[str, int]) -> tuple[bool, bool]:
            name, axis = candidate
            return bool(re.search("logit|prob|class|score", name, re.IGNORECASE)), outputs[name].shape[axis] in counts

        if candidates := [(name, axis) for name, x in outputs.items() if (axis := class_axis(name, x)) is not None]:
            return max(candidates, key=likelihood)
        is_labelled = self._given.labels is not None or len(set(self._given.folders)) > 1
        vectors = (name for name, x in outputs.items() if x.rank in (1, 2) and x.static_shape[-1] > 1)
        narrow = next((x for x in vectors if is_labelled and self._outputs[x].dtype.itemsize <= 2), None)
        return narrow, self._outputs[narrow].rank - 1 if narrow else 0

    def _find_labels(self) -> tuple[Array | None, str | None]:
        given, each = self._given, self._predictions // self._batch
        wanted = self._rows * each
        try:
            if given.labels is not None:
                if not self._scored:
                    raise NoLabels("no output of the model holds the scores of classes")
                if len(given.labels) != wanted:
                    raise NoLabels(f'there are {len(given.labels):,} labels, and "{self._scored}" needs {wanted:,}')
                if each == 1 and not 0 <= given.labels.min() <= given.labels.max() < self._classes:
                    raise NoLabels(f"a label is not from 0 to {self._classes - 1}")
                return given.labels, "the array of labels"
            if given.folders and self._scored and each == 1:
                numbers, how = classes_of(given.folders, self._names, self._classes, bool(given.class_names))
                self._folder_of = dict(zip(numbers, given.folders, strict=True))
                return np.array(numbers), how
            if given.folders and not self._scored and any(x.rank <= 2 for x in self._outputs.values()):
                raise NoLabels("no output of the model holds a score for each class")
        except NoLabels as why:
            if given.labels is not None or len(set(given.folders)) > 1:
                hint = _HOW_TO_LABEL if given.labels is None else "Give the number of each sample's class, from 0."
                self.notes.append(warning(Code.NO_LABELS, f"The accuracy was not measured: {why}.", hint))
        return None, None

    def _run_artifact(self, samples: Sequence[Arrays]) -> list[Arrays]:
        known = [self._of.verified.get(digest_of(sample)) for sample in samples]
        calls = [EntryCall(MAIN, sample) for sample, found in zip(samples, known, strict=True) if found is None]
        results = iter(self._of.bundle.run_calls(calls)[0] if calls else ())
        return [next(results).outputs if found is None else found for found in known]

    def _plan(self) -> tuple[Sequence[int], Runner, str]:
        """Chooses the samples and what runs them. All samples on a stand-in say more than a few on the artifact."""
        of, every, engine = self._of, range(len(self._samples)), self._of.bundle.engine
        others = [number for number in every if digest_of(self._samples[number]) not in of.verified]
        seconds = engine.seconds_per_sample(work_in(of.model.graph)) + 1e-3
        is_stream = bool(of.bundle.manifest.state)  # Its frames can't be run alone.
        affordable = 0 if self._labels is None or is_stream else int(_SECONDS_WITH_LABELS / seconds)
        if len(others) > affordable and of.quantized and not is_stream:
            return every, of.quantized.run_all, f"the quantized model, on {of.quantized.name}"
        left_out = np.random.default_rng(0).permutation(others)[affordable:].tolist()
        return sorted({*every} - {*left_out}), self._run_artifact, f"the artifact, on {engine.describe()}"

    def _results(self, numbers: Sequence[int], run: Runner) -> Iterator[tuple[int, Arrays, Arrays]]:
        tensors = (*self._of.model.graph.inputs.values(), *self._outputs.values())
        step = max(_MOST_BYTES // (sum(x.static_size * x.dtype.itemsize for x in tensors) + 1), 1)
        for start in range(0, len(numbers), step):
            samples = [self._samples[number] for number in numbers[start : start + step]]
            yield from zip(numbers[start:], self._of.source.run_all(samples), run(samples), strict=False)

    def _class(self, number: int) -> str:
        is_named = len(self._names) == self._classes
        return self._names[number].strip() if is_named else self._folder_of.get(number, str(number))

    def _compared(
        self, row: int, pairs: Mapping[str, tuple[Array, Array]], tally: _Tally
    ) -> tuple[float, DifferingSample]:
        """Counts one row of a batch. Returns a key that is higher the more the two differ, and its description."""
        comparable = (pair for pair in pairs.values() if pair[0].shape == pair[1].shape)
        noise = max((x.errors / (x.signal or 1) for x in (Sums.of([pair]) for pair in comparable)), default=0)
        noise = min(noise, 1) if math.isfinite(noise) else 1
        name = self._given.names[row] if self._given.names else str(row)
        found = DifferingSample(index=row, name=name, snr_db=round(-10 * math.log10(noise), 2) if noise else None)
        if self._scored is None:
            return noise, found
        actual, expected = (np.moveaxis(x, self._axis, -1).reshape(-1, self._classes) for x in pairs[self._scored])
        labels = None if self._labels is None else self._labels[row * len(actual) :][: len(actual)]
        tally.add(expected, actual, labels)
        if len(actual) == 1:
            found.source_class, found.artifact_class = (self._class(int(x.argmax())) for x in (expected, actual))
            found.label = None if labels is None else self._class(int(labels[0]))
        return noise + (len(actual) == 1 and expected.argmax() != actual.argmax()), found

    def measure(self) -> Accuracy | None:
        """Returns None for arrays that have no classes to agree on. Raises EngineError."""
        if not (self._given.names or self._labels is not None or (self._scored and len(self._samples) > 1)):
            return None
        (numbers, run, runner), tally, batch, rows = self._plan(), _Tally(), self._batch, []
        for number, expected, actual in self._results(numbers, run):
            whole = {name: (np.asarray(x), np.asarray(expected[name])) for name, x in actual.items()}
            for row in range(number * batch, min((number + 1) * batch, self._rows)):
                own = slice(row % batch, row % batch + 1)
                pairs = {
                    k: (a[own], b[own]) if batch > 1 and a.shape[:1] == (batch,) else (a, b)
                    for k, (a, b) in whole.items()
                }
                rows += [self._compared(row, pairs, tally)] if pairs else []
        return Accuracy(
            output=self._scored,
            samples=len(rows),
            measured_on=runner,
            labels=self._labelled_by,
            source=tally.scores(0, self._classes),
            artifact=tally.scores(1, self._classes),
            agreement=round(tally.agreeing / tally.rows, 6) if tally.rows else None,
            differing=[found for key, found in sorted(rows, key=lambda pair: -pair[0])[:_MOST_DIFFERING] if key],
        )
