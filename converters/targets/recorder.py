"""Keeps the record of one conversion: its stages, their IR, its files and its findings."""

import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from converters import passes
from converters.engines.engine import Packets
from converters.formats.mlir import writer as mlir
from converters.formats.streaming import Sink, hashed_file
from converters.ir import Module
from converters.ir.printer import print_graph
from converters.manifest import MANIFEST_NAME, Artifact, BundleFacts, Manifest
from converters.report import PassRun, Report, Stage

# Called as each stage starts, with the report so far.
Progress = Callable[[Report], None]


class Snapshot(NamedTuple):
    stage: str
    pass_name: str | None
    module: Module


class Recorder:
    def __init__(
        self,
        report: Report,
        out: Path,
        progress: Progress | None = None,
        keeps_graphs: bool = False,
        is_delivered: bool = True,
    ) -> None:
        self.is_delivered = is_delivered  # False for the conversions that only serve a check, whose files nobody gets.
        self.report, self.out, self._progress, self._keeps_graphs = report, out, progress, keeps_graphs
        self.manifest = Manifest(target=report.target, options=report.options)
        self.diagnostics, self._left_in_float = report.diagnostics, dict[str, str]()
        self.snapshots: list[Snapshot] = []  # Only on request, since they keep their weights alive.
        self.code: list[tuple[str, list[str]]] = []  # Each op of the artifact, with its source nodes.
        self.take_packets: Callable[[Sequence[Packets]], None] = lambda _: None  # Set where an engine counts them.

    @property
    def context(self) -> passes.PassContext:
        return passes.PassContext(self.manifest, self.diagnostics, self._left_in_float)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self.report.stages.append(stage := Stage(name=name))
        if self._progress:
            self._progress(self.report)
        started = time.perf_counter()
        try:
            yield
        finally:
            stage.seconds = round(time.perf_counter() - started, 4)
            self.update_report()

    def update_report(self) -> None:
        for name in BundleFacts.model_fields:
            setattr(self.report, name, getattr(self.manifest, name))

    def run_passes(self, groups: Iterable[passes.PassGroup], module: Module) -> Module:
        for group in groups:
            with self.stage(group.name):
                for one in group.passes:
                    with self.timed_pass(one.name):
                        module = one.run(module, self.context)
                    self.keep_snapshot(module, one.name)
                self.keep_entries(module)
        return module

    @contextmanager
    def timed_pass(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.report.stages[-1].passes.append(PassRun(name=name, seconds=round(time.perf_counter() - started, 4)))

    def keep_snapshot(self, module: Module, pass_name: str | None = None) -> None:
        if self._keeps_graphs:
            self.snapshots.append(Snapshot(self.report.stages[-1].name, pass_name, module))

    def keep_entries(self, module: Module) -> None:
        if not self.is_delivered:
            return
        is_plain = len(module.entries) == 1
        texts = (("" if is_plain else f"entry {name}: ") + print_graph(x) for name, x in module.entries.items())
        counts = sum((Counter(graph.op_counts()) for graph in module.entries.values()), Counter[str]())
        self.keep_ir("\n".join(texts), counts)

    def keep_module(self, module: mlir.ModuleOp) -> None:
        self.keep_ir(module.listing(), module.op_counts())
        computing = (op for op in module.ops if "const" not in op.name.partition(".")[2])
        self.code = [(op.name, [origin.node for origin in op.origins]) for op in computing]

    def keep_ir(self, text: str, op_counts: Mapping[str, int]) -> None:
        stage = self.report.stages[-1]
        stage.ir = f"ir/{len(self.report.stages):02}-{stage.name}.txt"
        stage.ops, stage.op_counts = sum(op_counts.values()), dict(op_counts)
        (self.out / "ir").mkdir(exist_ok=True)
        (self.out / stage.ir).write_text(text, encoding="utf-8")
        self.keep_files(stage.ir)

    def write_files(self, writers: Mapping[str, Callable[[Sink], object]]) -> None:
        """Writes files in parallel threads. Hashing, copying and outside tools all release the GIL."""

        def written(name: str) -> Artifact:
            with hashed_file(self.out / name) as file:
                writers[name](file)
            return Artifact(name=name, bytes=file.size, sha256=file.digest.hexdigest())

        with ThreadPoolExecutor() as threads:
            for artifact in threads.map(written, writers):
                self.report.artifacts.append(artifact)

    def write_texts(self, texts: Mapping[str, str]) -> None:
        for name, text in texts.items():
            (self.out / name).write_text(text, encoding="utf-8")
        self.keep_files(*texts)

    def copy_files(self, paths: Sequence[Path]) -> None:
        for path in paths:
            shutil.copyfile(path, self.out / path.name)
            self.keep_files(path.name)

    def keep_files(self, *names: str) -> None:
        """Lists files that were written. One that is listed already gets its new size and hash."""
        others = [artifact for artifact in self.report.artifacts if artifact.name not in names]
        self.report.artifacts = [*others, *(Artifact.of(self.out, name) for name in names)]

    def write_manifest(self) -> None:
        self.manifest.files = [x for x in self.report.artifacts if not x.name.startswith(("ir/", MANIFEST_NAME))]
        self.write_texts({MANIFEST_NAME: self.manifest.model_dump_json() + "\n"})

    def stop_on_errors(self) -> None:
        self.context.stop_on_errors()
