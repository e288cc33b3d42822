"""Verifies an artifact with open dimensions, at several sizes."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from converters.diagnostics import Code, ConversionError, Diagnostic, warning
from converters.engines.reference import Arrays
from converters.importers.dimensions import with_totals
from converters.ir import TensorType
from converters.ir.symbols import Size, Symbols, size_at
from converters.verify.findings import never_ran
from converters.verify.interface import with_shapes_of
from converters.verify.verification import Check, Verdict

Sizes = dict[str, int]


def _other_sizes(symbols: Symbols, first: Sizes) -> Iterator[Sizes]:
    """The least that the constraints allow, where special cases lurk, and one with odd sizes that all differ."""
    examples = symbols.examples
    least = [
        {name: max(symbols.ranges[name][0], n if x > 8 else 1) for name, x in examples.items()} for n in range(1, 65)
    ]
    odd = [{name: x + 1 + 2 * n * spread for n, (name, x) in enumerate(examples.items())} for spread in (1, 0)]
    scaled = [{name: x * up // down or 1 for name, x in examples.items()} for up, down in ((3, 2), (2, 1), (1, 2))]
    nudged = [{name: max(x + step, 1) for name, x in examples.items()} for step in (-1, 1)]
    single = [examples | {name: x + 1} for name, x in examples.items()]
    seen = [first]
    empty = [{name: symbols.ranges[name][0] and x for name, x in sizes.items()} for sizes in least]  # As a cache is.
    for candidates in (empty + least, itertools.chain(odd, scaled, nudged, single)):
        fitting = (with_totals(x, {}) for x in candidates)
        if found := next((x for x in fitting if x not in seen and symbols.allow(x)), None):
            seen.append(found)
            yield found


def _check_at(check: Check, sizes: Sizes, samples: Sequence[Arrays] | None) -> Check:
    """Inputs are seeded from a static import, but only the artifact runs."""
    types = {
        name: TensorType(x.dtype, tuple(size_at(size, sizes) for size in x.shape))
        for name, x in check.imported.inputs.items()
    }
    static, found = check.source.import_graph(types)
    if static is None or any(one.severity == "error" for one in found):
        raise ConversionError(*found)
    inputs, outputs = (
        with_shapes_of(check.bundle.inputs, static.inputs),
        with_shapes_of(check.bundle.outputs, static.outputs),
    )
    return replace(
        check, bundle=replace(check.bundle, inputs=inputs, outputs=outputs), imported=static, samples=samples
    )


def _badness(verdict: Verdict) -> tuple[int, float]:
    ratios = (output.error_ratio or 0 for output in verdict.verification.outputs)
    return ["passed", "inconclusive", "unavailable", "failed"].index(verdict.verification.status), max(
        ratios, default=0
    )


def verify_at_sizes(check: Check, symbols: Symbols) -> Verdict:
    """Gives the run that fared worst, with the diagnostics of all."""
    first = with_totals(symbols.examples, {})
    for name, sample in check.samples[0].items() if check.samples else ():
        given = dict(zip(check.imported.inputs[name].shape, sample.shape, strict=True))
        first |= {x: given[size] for x in first if (size := symbols.size(x, 0)) in given}
    all_sizes = [first, *_other_sizes(symbols, first)]
    verdicts, diagnostics = [], []
    leading = [x.shape[0].label for x in check.imported.inputs.values() if x.shape and isinstance(x.shape[0], Size)]
    for sizes in all_sizes:
        samples = check.samples if sizes is first else None
        verdict = _check_at(check, sizes, samples).run()
        alone = sizes | {name: 1 for name in leading if name in sizes}
        if verdict.verification.status == "unavailable" and not samples and alone != sizes and symbols.allow(alone):
            sizes |= alone  # ONNX Runtime's attention continues a prompt only for a batch of one.
            verdict = _check_at(check, sizes, None).run()
        verdicts.append(verdict)
        where = ", ".join(f"{name}={size}" for name, size in sizes.items())
        own = (x for x in verdict.diagnostics if x.code != Code.NOT_VERIFIED)
        diagnostics += [x.model_copy(update={"message": f"At {where}: {x.message}"}) for x in own]
    if len(all_sizes) == 1:
        message = "The constraints on the open dimensions left no second size to verify at."
        diagnostics.append(warning(Code.VERIFICATION_INCONCLUSIVE, message, "Bind them, or drop `dynamic`."))
    return _joined(verdicts, diagnostics, all_sizes, check.samples is not None)


def _joined(verdicts: Sequence[Verdict], diagnostics: list[Diagnostic], sizes: list[Sizes], are_given: bool) -> Verdict:
    """What one size leaves unshown, another may show. A size that the source can't run shows nothing."""
    ran = [
        (verdict, own)
        for verdict, own in zip(verdicts, sizes, strict=True)
        if verdict.verification.status != "unavailable"
    ]
    if verdicts[0].verification.status == "unavailable" or len(ran) < min(len(sizes), 2):
        lost = max(verdicts, key=_badness)
        return replace(lost, diagnostics=[*diagnostics, *(x for x in lost.diagnostics if x.code == Code.NOT_VERIFIED)])
    worst = max((verdict for verdict, _ in ran), key=_badness)
    result, lists = worst.verification, [verdict.verification.unexercised for verdict, _ in ran]
    result.sizes, result.unexercised = [own for _, own in ran], [x for x in lists[0] if all(x in y for y in lists)]
    gaps = [[x for x in verdict.diagnostics if x.code == Code.NOT_VERIFIED and not x.node] for verdict, _ in ran]
    if result.status == "inconclusive":
        result.status, result.reason = "passed", None
    joined = replace(worst, diagnostics=diagnostics)
    joined.doubt([*(gaps[0] if all(gaps) else ()), *(never_ran(part, are_given) for part in result.unexercised)])
    return joined
