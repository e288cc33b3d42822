"""The inputs of the checker: a bundle, its source, and a scenario of calls with their expected results."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from converters.diagnostics import Diagnostic
from converters.engines.bundle import Bundle, EntryCall
from converters.engines.reference import Arrays, Reference
from converters.importers.bound_model import BoundModel
from converters.importers.source import Cut, LayeredSource, Source
from converters.ir import Array, Graph, Module
from converters.ir.types import BF16
from converters.report import Tolerance
from converters.targets.compiler import Compiler
from converters.verify.comparison import default_tolerance, in_half_precision
from converters.verify.judge import Judge
from converters.verify.seeded import SEED

# Converts a part of the model as the whole was converted. Raises ConversionError.
ConvertPart = Callable[[Cut], AbstractContextManager[Bundle]]


@dataclass(frozen=True)
class Reconversion:
    """Makes further artifacts of the model in the way that the bundle was made."""

    source: LayeredSource
    convert: ConvertPart
    # The bundle came from elsewhere, so what is found in those artifacts holds for it only if it gives their results.
    is_foreign: bool = False
    is_reproducible: bool = True  # A fresh conversion must give the bundle's very results.


@dataclass(frozen=True)
class Check:
    bundle: Bundle
    compiler: Compiler[Any]
    source: Source
    module: Module  # What the source computes, with its dimensions still open.
    samples: Sequence[Arrays] | None  # The user's samples.
    again: Reconversion | None = None
    seed: int = SEED
    samples_calibrated: bool = False
    adds_samples: bool = True  # Whether seeded samples and other sizes may complete the given samples.

    @property
    def given_tolerance(self) -> Tolerance | None:
        given = self.compiler.options.tolerance
        return None if given is None else Tolerance(relative=given, reason='set by the option "tolerance"')

    def judge_for(self, graph: Graph) -> Judge:
        manifest, engine = self.bundle.manifest, self.bundle.engine
        in_half = engine.half_precision is not None
        if self.given_tolerance:
            return Judge(graph, self.given_tolerance, in_half, float_noise=False, curve_error=engine.curve_error)
        dtypes = {value.dtype for value in (*graph.inputs.values(), *graph.all_ops)}
        dtypes |= {np.dtype(info.artifact_dtype) for info in (*manifest.inputs, *manifest.outputs)}
        if self.source.has_bfloat16:
            dtypes.add(BF16)
        tolerance = in_half_precision(default_tolerance(dtypes), engine.half_precision)
        return Judge(graph, tolerance, in_half, curve_error=engine.curve_error)


@dataclass(frozen=True, eq=False)
class Subject:
    """The model, the judge and the reference for the calls of one size."""

    model: BoundModel
    judge: Judge
    reference: Reference


@dataclass(frozen=True)
class CheckedCall:
    call: EntryCall
    expected: Arrays | None  # None if the source tells no result for this call.
    subject: Subject
    sample: Arrays  # What a user would send as a sample, to make this call again.
    is_added: bool = False  # Neither the user's nor the first seeded one, so it may be meaningless to the model.
    where: str = ""  # Places the call in a message, such as " at n=5".
    in_float: Array | None = None  # A language model's logits before it was quantized, if its divergence is measured.

    @property
    def inputs(self) -> Arrays:
        return self.call.inputs


@dataclass
class Scenario:
    calls: Sequence[CheckedCall]
    are_given: bool
    # Returns a call that holds none of the user's data, for the bundle's sample. None stands for the first call.
    public_call: Callable[[], CheckedCall | None] | None = None
    notes: list[Diagnostic] = field(default_factory=list)
    # Returns the errors for what the calls left unverified, given the sizes at which each ran.
    gaps: Callable[[Sequence[Mapping[str, int]]], list[Diagnostic]] = lambda _: []
    prompt_tokens: int = 0
    decoded_tokens: int = 0
