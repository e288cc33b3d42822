"""What samples are read for, and what is known of them once they are read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from converters.diagnostics import Code, ConversionError, Diagnostic, error
from converters.engines.reference import Arrays
from converters.importers.signature import DeclaredInput
from converters.ir import Array
from converters.preprocess import Preprocess


@dataclass(frozen=True)
class Interface:
    """The inputs that the samples must fill."""

    inputs: Sequence[DeclaredInput]  # With the sizes that the options bind.
    preprocess: Mapping[str, Preprocess]
    folder: Path  # The model's tokenizer and configuration lie there.
    bounds: Mapping[str, int] = field(default_factory=dict)  # Of the dimensions that stay open.
    takes_prompts: bool = False

    @property
    def listing(self) -> str:
        return ", ".join(map(str, self.inputs))

    def only_input(self, candidates: Sequence[DeclaredInput], what: str) -> DeclaredInput:
        if len(self.inputs) == len(candidates) == 1:
            return candidates[0]
        hint = 'Give the others in the option "fixed_inputs", or send an .npz file for each sample.'
        raise invalid(f"{what} fill one input, and the model takes {self.listing}.", hint)


@dataclass
class GivenSamples:
    stacked: Arrays | None = None  # The arrays of an .npz file, which are still to be split.
    samples: Sequence[Arrays] = ()
    batch: int = 1  # So many files make one sample. The last may be filled up with repeats.
    # The next four have an entry for each file.
    names: Sequence[str] = ()
    folders: Sequence[str] = ()  # Those that may name each row's class.
    pictures: Sequence[Path] = ()
    labels: Array | None = None
    class_names: Sequence[str] = ()
    preprocess: Mapping[str, Preprocess] = field(default_factory=dict)  # How sounds were read.
    are_texts: bool = False
    notes: list[Diagnostic] = field(default_factory=list)


def invalid(message: str, hint: str | None = None) -> ConversionError:
    return ConversionError(error(Code.INVALID_INPUTS, message, hint))


class UnreadableSample(Exception):
    """One file can't be used. The reader goes on, to name all such files."""
