"""Adds Mesa's figures for each kernel to the report: registers, spills and issue slots."""

from pathlib import Path

from converters.diagnostics import Code, warning
from converters.engines.ir3 import MachineCode
from converters.engines.isolation import EngineError
from converters.engines.mesa import Mesa
from converters.formats.artifacts import OPENCL_KERNELS
from converters.manifest import Manifest, MesaFigures
from converters.passes import PassContext
from converters.targets.adreno.devices import Device
from converters.targets.adreno.opencl import selecting


def machine_code(manifest: Manifest, folder: Path, mesa: Mesa, device: Device) -> dict[str | None, MachineCode]:
    """Compiles each kernel function with the options that model.c would use. Raises EngineError."""
    functions = list(dict.fromkeys(kernel.function for kernel in manifest.kernels))
    language = f"-cl-std=CL{device.opencl_c}"
    if manifest.device_use and manifest.device_use.takes_dot_products:
        language = "-cl-std=CL3.0 -DKHRONOS_DOT_PRODUCT"
    builds = [f"{language} -DHAS_HALVES=1 {selecting(range(number, number + 1))}" for number in range(len(functions))]
    source = (folder / OPENCL_KERNELS).read_text(encoding="utf-8")
    return dict(zip(functions, mesa.compile(source, builds, device.model), strict=True))


def add_mesa_figures(context: PassContext, folder: Path, mesa: Mesa, device: Device) -> None:
    manifest = context.manifest
    try:
        compiled = machine_code(manifest, folder, mesa, device)
    except EngineError as failure:
        message = f"Mesa did not compile the kernels for an Adreno {device.model}: {failure}"
        hint = "Only the figures are missing. Qualcomm's compiler differs, so try the bundle's benchmark on a phone."
        context.diagnostics.append(warning(Code.NO_MESA_FIGURES, message, hint))
        return
    for kernel in manifest.kernels:
        code = compiled[kernel.function]
        has_sum = kernel.multiply_adds and code.loop_multiply_adds
        kernel.mesa = MesaFigures(
            adreno=device.model,
            registers=code.registers,
            waves=code.waves,
            wave_size=code.wave_size,
            spills=code.spills,
            multiply_adds_per_slot=round(code.loop_multiply_adds / code.loop_slots, 3) if has_sum else None,
        )
