from converters.importers.mlir import Importers

stablehlo_op = Importers("stablehlo")
