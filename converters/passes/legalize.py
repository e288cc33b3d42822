"""The legalization driver: rewrites until the target takes every op, or reports every op that it doesn't."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from converters.diagnostics import Code, Diagnostic, NodeError
from converters.ir import AnyPrimitive, Graph, Origin, Value, opaque, ops
from converters.ir.rewrite import rebuilt, rewrite_graph
from converters.passes import PassContext

# Gives the same value in other ops, or None where it doesn't apply. What it builds is legalized in turn.
Rule = Callable[[Value], Value | None]

_MAX_DEPTH = 40  # Far more than any chain of rules needs; only rules that undo each other reach it.


@dataclass
class Legality:
    """Describes which ops a target takes, and holds its rewrites for the rest."""

    target: str
    why_illegal: Callable[[Value], str | None]
    _rules: dict[AnyPrimitive | None, list[Rule]] = field(default_factory=lambda: defaultdict(list))

    def rule(self, *prims: AnyPrimitive, first: bool = False) -> Callable[[Rule], Rule]:
        """Registers a rewrite for illegal ops of these primitives, or with none given, of any."""

        def register(rule: Rule) -> Rule:
            for prim in prims or [None]:
                self._rules[prim].insert(0 if first else len(self._rules[prim]), rule)
            return rule

        return register

    def stricter(self, why_illegal: Callable[[Value], str | None], target: str | None = None) -> "Legality":
        """Returns a copy with another test of legality. Rules that are added to it come after the present ones."""
        rules = {prim: list(own) for prim, own in self._rules.items()}
        return Legality(target or self.target, why_illegal, defaultdict(list, rules))

    def rules_for(self, op: Value) -> Iterator[Rule]:
        yield from self._rules[op.prim]
        yield from self._rules[None]
        if decompose := op.prim.decompose:
            yield lambda op: decompose(*op.operands, **op.attrs)


def blame(op: Value, refusal: NodeError, found: list[Diagnostic]) -> None:
    """Adds one error for each of the op's source nodes, unless that node already has one."""
    for origin in op.origins or [Origin("?", op.prim.name)]:
        if not any(known.node == origin.node and known.severity == "error" for known in found):
            found.append(origin.blame(refusal))


def illegal(reason: str, target: str) -> NodeError:
    return NodeError(f"{reason} on {target}", "Change the node, or use another target.", Code.NOT_LEGALIZABLE)


def legalize(graph: Graph, context: PassContext, legality: Legality) -> Graph:
    """Replaces each op that the target lacks, by its own rules or else by the op's decomposition. For TOSA:

    %1 = divide(%a, %b)    →    %1 = reciprocal(%b)
                                %2 = multiply(%a, %1)

    What a rule builds is legalized as it is built, so one walk is enough. An op that no rule helps becomes opaque.
    """
    depth = 0

    def make_legal(op: Value) -> Value:
        nonlocal depth
        if op.prim in (ops.tuple_, ops.get_result) or (reason := legality.why_illegal(op)) is None:
            return op
        depth += 1
        try:
            for rule in legality.rules_for(op) if depth <= _MAX_DEPTH else ():
                if (replacement := rule(op)) is not None:
                    assert replacement.type == op.type, f"{rule} turned {op} into {replacement}"
                    return replacement
        finally:
            depth -= 1
        raise illegal(reason, legality.target)

    def build(op: Value, new: Mapping[Value, Value]) -> Value:
        operands = [new[operand] for operand in op.operands]
        try:
            return rebuilt(op, operands, regions=legal)
        except NodeError as refusal:
            blame(op, refusal, context.diagnostics)
            return opaque(op.type, *operands)

    def legal(graph: Graph) -> Graph:
        return rewrite_graph(graph, build, intercept=make_legal)

    return legal(graph)
