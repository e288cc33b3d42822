"""Puts a verified artifact's accuracy on the user's samples into the report."""

import time
from collections.abc import Sequence

from converters.diagnostics import Code, warning
from converters.engines.reference import Arrays, digest_of
from converters.formats.artifacts import PICTURES
from converters.formats.model_config import class_names
from converters.importers.bound_model import BoundModel
from converters.importers.samples.given import GivenSamples
from converters.pipeline.conversion import Conversion


def measure_accuracy(whole: Conversion, samples: Sequence[Arrays], given: GivenSamples, keeps_pictures: bool) -> None:
    """It never changes the verdict. A language model has a loss of its own, and a random model no right answer."""
    from converters.verify.accuracy import AccuracyMeter, Contenders

    assert whole.module and whole.verdict
    if whole.decoder or whole.module.seed:
        return
    report, upload, started = whole.recorder.report, whole.upload, time.perf_counter()
    results = [pair for pair in whole.verdict.results if not (whole.state and pair[0].is_added)]
    # In a stream that was checked against the quantized model, each frame had that model's state.
    taken = samples if whole.state else [call.inputs for call, _ in results]
    try:
        contenders = Contenders(
            upload.references[0],
            BoundModel.for_sample(whole.source, whole.module, samples[0]),
            whole.bundle,
            {digest_of(inputs): result.outputs for inputs, (_, result) in zip(taken, results, strict=False)},
            None if whole.source is upload else whole.source.references[0],
            upload.class_names or (class_names(whole.folder) if given.names else ()),
        )
        meter = AccuracyMeter(contenders, samples, given)
        report.accuracy = accuracy = meter.measure()
    except Exception as failure:  # The artifact is verified, and no fault in measuring it takes that back.
        report.diagnostics.append(
            warning(Code.NOT_EXPLAINED, f"Measuring the accuracy failed: {failure}", "The verdict stands.")
        )
        return
    report.diagnostics += meter.notes
    if accuracy:
        report.verification.seconds["accuracy"] = round(time.perf_counter() - started, 3)
    for place, one in enumerate(accuracy.differing if accuracy and given.pictures and keeps_pictures else ()):
        from converters.importers.samples.images import save_thumbnail

        (whole.recorder.out / PICTURES).mkdir(exist_ok=True)
        one.picture = f"{PICTURES}{place}.jpg"
        save_thumbnail(given.pictures[one.index], whole.recorder.out / one.picture)
