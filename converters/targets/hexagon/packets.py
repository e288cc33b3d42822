"""Records the packets that the emulator counted: by step in the manifest, and by source node as the report's cost."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise

from converters.engines.engine import Packets
from converters.loops.program import GENERIC, Block, Branch, Program, Step, While, steps_in
from converters.report import costed
from converters.targets.c_language import note_entry_costs
from converters.targets.cost import Work, cost_by_node
from converters.targets.hexagon.scalar_work import SCALAR_KERNELS, scalar_nodes, slow_nodes
from converters.targets.hexagon.vectors.unit import Hvx
from converters.targets.recorder import Recorder

_CALL_PACKETS, _KERNEL_PACE = 100, 50  # A kernel's call overhead, and its multiply-adds per packet on a small layer.


def note_packets(recorder: Recorder, program: Program, packets: Sequence[Packets]) -> None:
    """Records each step's packets and their sum, and warns about slow nodes."""
    manifest = recorder.manifest
    for kernel, counted in zip(manifest.kernels, packets, strict=True):
        kernel.packets, kernel.packets_on_four_threads = counted.whole, counted.longest_part
        kernel.packets_are_estimated = counted.is_estimate
    note_entry_costs(manifest)
    shares = dict(_shares(program.body, {step: x.whole for step, x in zip(program.steps, packets, strict=True)}))
    entries, which = costed(program.entries)
    is_estimate = any(x.packets_are_estimated for x in manifest.kernels if x.entry in entries)
    source = "qemu-hexagon" + ", partly estimated" * is_estimate + which
    pieces = (Work(step.credited, taken) for step, taken in shares.items() if step.entry in entries)
    recorder.report.cost = cost_by_node("packets", source, pieces)
    scalar = list(scalar_nodes(shares)) if manifest.quantized_ops else []
    looped = {step for node in _loops(program.body) for step in steps_in([node])}
    # A step in a loop runs about as often as its estimate goes into its share.
    runs = {step: max(taken / _estimate(step), 1) if step in looped else 1 for step, taken in shares.items()}
    counted_steps = {step: taken for step, taken in shares.items() if step.entry in entries}
    slow = [found for found in slow_nodes(counted_steps, runs) if all(found.node != known.node for known in scalar)]
    recorder.diagnostics += [*scalar, *slow]


def _loops(block: Block) -> Iterator[While]:
    for node in block:
        if isinstance(node, Branch):
            yield from _loops([*node.then, *node.otherwise])
        elif isinstance(node, While):
            yield node


def _shares(block: Block, packets: Mapping[Step, int]) -> Iterator[tuple[Step, int]]:
    """Yields each step's packets. A loop is measured as a whole, so its packets are split by estimates."""
    for node in block:
        if isinstance(node, Step):
            yield node, packets[node]
        elif isinstance(node, Branch):
            yield from _shares([*node.then, *node.otherwise], packets)
        else:
            steps = list(steps_in([node]))
            total, ends = sum(packets[step] for step in steps), list(accumulate(map(_estimate, steps), initial=0.0))
            bounds = pairwise(round(total * end / ends[-1]) for end in ends)
            yield from zip(steps, (end - start for start, end in bounds), strict=True)


def _estimate(step: Step) -> float:
    if step.kernel == GENERIC or step.vector_body:
        return 1 + Hvx(takes_floats=True).cost(step.vector_body or step.body).total
    return _CALL_PACKETS + step.multiply_adds / (1 if step.kernel in SCALAR_KERNELS else _KERNEL_PACE)
