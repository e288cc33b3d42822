from converters.importers.mlir.table import Importers

stablehlo_op = Importers("stablehlo")
