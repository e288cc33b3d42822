from converters.importers.registry import Registry

stablehlo_op = Registry("stablehlo")
