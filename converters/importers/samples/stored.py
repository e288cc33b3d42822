"""Samples that lie in files, so that their number costs no memory. They go to a helper process as paths."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from converters.engines.reference import Arrays
from converters.ir import Array


@dataclass(frozen=True, eq=False)
class StoredSample(Mapping[str, Array]):
    paths: Mapping[str, Path]

    @classmethod
    def of(cls, arrays: Arrays, stem: Path) -> "StoredSample":
        sample = cls({name: Path(f"{stem}-{number}.npy") for number, name in enumerate(arrays)})
        for name, path in sample.paths.items():
            np.save(path, arrays[name])
        return sample

    def replaced_by(self, arrays: Arrays) -> "StoredSample":
        """Stores the same values in the types of `arrays`, and returns them in that order."""
        for name, array in arrays.items():
            if array.dtype != (stored := self[name]).dtype or not np.array_equal(array, stored):
                np.save(self.paths[name], array)
        return StoredSample({name: self.paths[name] for name in arrays})

    def __getitem__(self, name: str) -> Array:
        return np.asarray(np.load(self.paths[name]))

    def __contains__(self, name: object) -> bool:
        return name in self.paths

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)
