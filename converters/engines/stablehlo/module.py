"""Parses and edits a StableHLO module with jaxlib's bindings. This runs in the helper process."""

import codecs
import io
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from converters.engines.stablehlo.xla import start_jax
from converters.ir import StaticShape

# Locates a value of the main function: its operation's index (None for an argument), and its own index.
Place = tuple[int | None, int]


class ParsedModule:
    def __init__(self, data: bytes, is_jax_export: bool) -> None:
        from jaxlib.mlir import ir

        self.ir, self.exported = ir, None
        if is_jax_export:
            self.exported = _exported(data)
            data = self.exported.mlir_module_serialized
        self.module = self._parsed(data)
        if self.exported:
            self._take_the_callers_arguments(self.exported)

    def _parsed(self, data: bytes) -> Any:
        from jaxlib.mlir.dialects import stablehlo

        if re.match(rb"ML\xefR.{1,2}StableHLO_v", data, re.DOTALL):
            return stablehlo.deserialize_portable_artifact(self.ir.Context.current, data)
        if b"quant" in data:  # jaxlib offers no way to load that dialect but to deserialize a module that uses it.
            sample = "func.func private @f(%a: tensor<!quant.uniform<i8:f32, 1.0>>) { return }"
            self._parsed(stablehlo.serialize_portable_artifact_str(sample, stablehlo.get_current_version()))
        return self.ir.Module.parse(data)

    @property
    def main(self) -> Any:
        functions = [op for op in self.module.body.operations if op.operation.name == "func.func"]
        public = [op for op in functions if "sym_visibility" not in op.attributes or op.visibility.value == "public"]
        found = [op for op in functions if op.name.value == "main"] or public
        if len(found) != 1 or found[0].is_external:
            raise ValueError("it has no function `main`, and no single public function")
        return found[0]

    def _retype_main(self, results: Sequence[Any]) -> None:
        taken = [argument.type for argument in self.main.entry_block.arguments]
        self.main.attributes["function_type"] = self.ir.TypeAttr.get(self.ir.FunctionType.get(taken, results))

    def _take_the_callers_arguments(self, exported: Any) -> None:
        """Gives `main` the exported function's arguments.

        JAX adds an argument that picks a platform, and drops those that the function ignores.
        """
        from jax._src.interpreters.mlir import dtype_to_ir_type
        from jaxlib.mlir.dialects import stablehlo

        ir, block = self.ir, self.main.entry_block
        if exported.ordered_effects:
            raise ValueError("the function has side effects, such as printing")
        old, dynamic = list(block.arguments), ir.ShapedType.get_dynamic_size()
        shapes = [[size if isinstance(size, int) else dynamic for size in x.shape] for x in exported.in_avals]
        types = [
            ir.RankedTensorType.get(s, dtype_to_ir_type(x.dtype))
            for s, x in zip(shapes, exported.in_avals, strict=True)
        ]
        # With symbolic shapes or several platforms, the arguments' names are in the function that `main` wraps.
        functions = (op for op in self.module.body.operations if op.operation.name == "func.func")
        inner = next((op for op in functions if op.name.value == "_wrapped_jax_export_main"), self.main)
        locations = [x.location for x in inner.entry_block.arguments]
        named = dict(zip(reversed(exported.module_kept_var_idx), reversed(locations), strict=False))
        new = [block.add_argument(type, named.get(n) or ir.Location.unknown()) for n, type in enumerate(types)]
        replacements = [new[number] for number in exported.module_kept_var_idx]
        if len(exported.platforms) > 1:
            platform = exported.platforms.index("cpu") if "cpu" in exported.platforms else 0
            number = np.asarray(platform, np.int64 if "i64" in str(old[0].type) else np.int32)
            with ir.InsertionPoint.at_block_begin(block):
                replacements.insert(0, stablehlo.constant(ir.DenseElementsAttr.get(number)))
        for argument, replacement in zip(old, replacements, strict=True):
            argument.replace_all_uses_with(replacement)
        for _ in old:
            block.erase_argument(0)
        if "arg_attrs" in self.main.attributes:
            del self.main.attributes["arg_attrs"]
        self._retype_main(self.main.type.results)

    def apply(self, passes: str) -> None:
        from jaxlib.mlir.passmanager import PassManager

        PassManager.parse(f"builtin.module({passes})").run(self.module.operation)

    def operations(self) -> list[Any]:
        found: list[Any] = []

        def collect(op: Any) -> Any:
            found.append(op)
            return self.ir.WalkResult.ADVANCE

        self.module.operation.walk(collect)
        return found

    def bytecode(self) -> bytes:
        self.module.operation.write_bytecode(buffer := io.BytesIO())
        return buffer.getvalue()

    def legalize_shape_dialect(self) -> None:
        if any(op.name.startswith("shape.") for op in self.operations()):
            self.apply("func.func(shape-legalize-to-stablehlo)")

    def specialize(self, shapes: Sequence[StaticShape], keep_locations: bool = True) -> None:
        """Makes every shape static. JAX's own assertions about the dimensions are checked on the way."""
        from jaxlib import _jax

        self.main.attributes["sym_name"] = self.ir.StringAttr.get("main")
        arguments = list(self.main.entry_block.arguments)
        self.legalize_shape_dialect()
        if not all(x.type.has_static_shape for x in arguments):
            types = [
                self.ir.RankedTensorType.get(shape, x.type.element_type)
                for shape, x in zip(shapes, arguments, strict=True)
            ]
            self.apply(f"stablehlo-refine-arguments{{types='{','.join(map(str, types))}'}}")
        elif not any(op.name.startswith("stablehlo.") and _is_dynamic(op.name) for op in self.operations()):
            return
        refine = partial(
            _jax.mlir.refine_polymorphic_shapes,
            enable_shape_assertions=True,
            validate_static_shapes=False,
            enable_shardy=True,
        )
        located = self.bytecode() if keep_locations else None
        self.forget_locations()
        refined = refine(self.bytecode())  # Any error comes from this run, which has no locations to quote.
        self.module = self._parsed(refine(located) if located else refined)

    def keep_only_assertions(self) -> None:
        """Drops all but the shape assertions from a module that starts with them, as our artifacts do."""
        *body, end = block = list(self.main.entry_block.operations)
        with self.ir.InsertionPoint(end):
            self.ir.Operation.create("func.return")
        last = max((n for n, op in enumerate(body) if op.operation.name == "stablehlo.custom_call"), default=-1)
        for op in reversed(block[last + 1 :]):
            op.operation.erase()
        self._retype_main(results=[])
        del self.main.attributes["res_attrs"]

    def forget_locations(self) -> None:
        """Strips the locations, because XLA's errors quote the line at a location from whatever local file it names."""
        self.apply("strip-debuginfo")

    def _reprint(self) -> None:
        """Prints and parses the module again, with each resource inlined where it is used."""
        printed = self.module.operation.get_asm(print_generic_op_form=True, enable_debug_info=True)
        text, _, resources = printed.partition("\n{-#")
        data = dict(re.findall(r'([^\s"]+)"?: "0x\w{8}(\w*)"', resources))
        text = re.sub(r'dense_resource<"?([^">]+)"?>', lambda found: f'dense<"0x{data[found[1]]}">', text)
        # StableHLO's lowering of quantized types stores `u8` as signed, but not `ui8`.
        self.module = self._parsed(re.sub(r"(!quant\.uniform<)u(\d)", r"\1ui\2", text).encode())

    def inline_resources(self) -> None:
        constants = (op.attributes["value"] for op in self.operations() if op.name.endswith(".constant"))
        if any(not isinstance(x, self.ir.DenseElementsAttr) for x in constants):
            self._reprint()

    def cut(self, inputs: Mapping[str, Place], kept: Container[int], outputs: Mapping[str, Place]) -> None:
        """Keeps only the operations of `main` whose indices are in `kept`, and gives it these inputs and outputs."""
        ir, block = self.ir, self.main.entry_block
        arguments, operations = list(block.arguments), list(block.operations)

        def value_at(place: Place) -> Any:
            return arguments[place[1]] if place[0] is None else operations[place[0]].results[place[1]]

        with ir.InsertionPoint(operations[-1]):
            end = ir.Operation.create("func.return", operands=[value_at(place) for place in outputs.values()])
        for old in map(value_at, inputs.values()):
            old.replace_all_uses_with(block.add_argument(old.type, ir.Location.unknown()))
        for number in reversed(range(len(operations))):
            if number not in kept:
                operations[number].operation.erase()
        for _ in arguments:
            block.erase_argument(0)
        self._retype_main([x.type for x in end.operands])
        for listing, key, names in (("arg_attrs", "jax.arg_info", inputs), ("res_attrs", "jax.result_info", outputs)):
            named = [ir.DictAttr.get({key: ir.StringAttr.get(name)}) for name in names]
            self.main.attributes[listing] = ir.ArrayAttr.get(named)
        self.apply("symbol-dce")

    def as_xla_takes_it(self) -> bytes:
        self.forget_locations()
        self.inline_resources()
        if any("!quant." in str(x.type) for op in self.operations() for x in (*op.operands, *op.results)):
            self._reprint()
            try:
                self.apply("func.func(stablehlo-legalize-quant-to-math)")
            except self.ir.MLIRError:  # That pass has integer forms for few ops. The rest go through float.
                self.apply("func.func(stablehlo-legalize-quantized-op-to-qdq,stablehlo-legalize-quant-to-math)")
        return self.bytecode()


def _is_dynamic(name: str) -> bool:
    return "dynamic_" in name and name not in ("stablehlo.dynamic_slice", "stablehlo.dynamic_update_slice")


def _exported(data: bytes) -> Any:
    from unittest.mock import patch

    from jax import export, tree_util
    from jax._src.export import serialization

    # Only flat arguments matter here, and the classes that held them exist in the exporting program alone.
    with patch.object(
        serialization, "_deserialize_pytreedef", lambda _, leaves: tree_util.tree_structure(list(leaves))
    ):
        return export.deserialize(bytearray(data))


@contextmanager
def opened(data: bytes, is_jax_export: bool = False) -> Iterator[ParsedModule]:
    start_jax()
    from jax._src.interpreters.mlir import make_ir_context
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import stablehlo

    stablehlo.register_stablehlo_passes()
    with make_ir_context(), ir.Location.unknown():
        yield ParsedModule(data.removeprefix(codecs.BOM_UTF8), is_jax_export)
