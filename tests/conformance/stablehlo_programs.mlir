// Programs for the StableHLO rows of the operator table. programs.py generates those of the elementwise operators.
func.func @main(%x: tensor<2x3xf32>, %i: tensor<i32>) -> (tensor<3x2xf32>, tensor<2x4xf32>, tensor<2x3xf32>, tensor<2x3xi32>) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.transpose %x, dims = [1, 0] : (tensor<2x3xf32>) -> tensor<3x2xf32>
  %1 = stablehlo.reverse %0, dims = [0] : tensor<3x2xf32>
  %2 = stablehlo.reshape %1 : (tensor<3x2xf32>) -> tensor<2x3xf32>
  %3 = stablehlo.concatenate %2, %x, dim = 1 : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x6xf32>
  %4 = stablehlo.slice %3 [0:2, 1:5:2] : (tensor<2x6xf32>) -> tensor<2x2xf32>
  %5 = stablehlo.pad %4, %zero, low = [0, 1], high = [0, 0], interior = [0, 1] : (tensor<2x2xf32>, tensor<f32>) -> tensor<2x4xf32>
  %6 = stablehlo.dynamic_slice %x, %i, %i, sizes = [1, 2] : (tensor<2x3xf32>, tensor<i32>, tensor<i32>) -> tensor<1x2xf32>
  %7 = stablehlo.dynamic_update_slice %2, %6, %i, %i : (tensor<2x3xf32>, tensor<1x2xf32>, tensor<i32>, tensor<i32>) -> tensor<2x3xf32>
  %8 = stablehlo.broadcast_in_dim %i, dims = [] : (tensor<i32>) -> tensor<2x3xi32>
  %9 = stablehlo.iota dim = 1 : tensor<2x3xi32>
  %10 = stablehlo.add %8, %9 : tensor<2x3xi32>
  %11 = stablehlo.tuple %7, %1 : tuple<tensor<2x3xf32>, tensor<3x2xf32>>
  %12 = stablehlo.get_tuple_element %11[0] : (tuple<tensor<2x3xf32>, tensor<3x2xf32>>) -> tensor<2x3xf32>
  %13 = stablehlo.optimization_barrier %12 : tensor<2x3xf32>
  return %1, %5, %13, %10 : tensor<3x2xf32>, tensor<2x4xf32>, tensor<2x3xf32>, tensor<2x3xi32>
}
// -----
func.func @main(%x: tensor<4xf32>, %y: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xi1>, tensor<4xi32>, tensor<4xf32>) {
  %0 = stablehlo.compare LT, %x, %y : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xi1>
  %1 = stablehlo.select %0, %x, %y : tensor<4xi1>, tensor<4xf32>
  %2 = stablehlo.is_finite %x : (tensor<4xf32>) -> tensor<4xi1>
  %3 = stablehlo.convert %x : (tensor<4xf32>) -> tensor<4xi32>
  %4 = stablehlo.clamp %1, %x, %y : tensor<4xf32>
  return %1, %2, %3, %4 : tensor<4xf32>, tensor<4xi1>, tensor<4xi32>, tensor<4xf32>
}
// -----
func.func @main(%x: tensor<4xf32>) -> tensor<4xi32> {
  %0 = stablehlo.bitcast_convert %x : (tensor<4xf32>) -> tensor<4xi32>
  return %0 : tensor<4xi32>
}
// -----
func.func @main(%x: tensor<4xi8>) -> tensor<4xui8> {
  %0 = stablehlo.bitcast_convert %x : (tensor<4xi8>) -> tensor<4xui8>
  return %0 : tensor<4xui8>
}
// -----
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = stablehlo.reduce_precision %x, format = e5m10 : tensor<4xf32>
  return %0 : tensor<4xf32>
}
// -----
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = stablehlo.uniform_quantize %x : (tensor<4xf32>) -> tensor<4x!quant.uniform<i8:f32, 0.1:3>>
  %1 = stablehlo.uniform_dequantize %0 : (tensor<4x!quant.uniform<i8:f32, 0.1:3>>) -> tensor<4xf32>
  return %1 : tensor<4xf32>
}
// -----
func.func @main(%x: tensor<1x4x4x2xf32>, %a: tensor<2x2xf32>) -> (tensor<1x3x3x2xf32>, tensor<2x2xf32>, tensor<2x2xf32>) {
  %w = stablehlo.constant dense<0.5> : tensor<2x2x2x2xf32>
  %c = stablehlo.constant dense<[0.5, 2.0]> : tensor<2xf32>
  %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (tensor<1x4x4x2xf32>, tensor<2x2x2x2xf32>) -> tensor<1x3x3x2xf32>
  %1 = stablehlo.dot_general %a, %a, contracting_dims = [1] x [0] : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  %2 = "stablehlo.batch_norm_inference"(%a, %c, %c, %c, %c) {epsilon = 0.001 : f32, feature_index = 1 : i64}
    : (tensor<2x2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<2x2xf32>
  return %0, %1, %2 : tensor<1x3x3x2xf32>, tensor<2x2xf32>, tensor<2x2xf32>
}
// -----
func.func @main(%a: tensor<3x3xf32>, %b: tensor<3x2xf32>) -> tensor<3x2xf32> {
  %0 = "stablehlo.triangular_solve"(%a, %b) {left_side = true, lower = true, unit_diagonal = false, transpose_a = #stablehlo<transpose NO_TRANSPOSE>}
    : (tensor<3x3xf32>, tensor<3x2xf32>) -> tensor<3x2xf32>
  return %0 : tensor<3x2xf32>
}
// -----
func.func @main(%x: tensor<1x4x4x1xf32>) -> (tensor<1x4x1xf32>, tensor<1x2x2x1xf32>, tensor<1x4x4x1xf32>, tensor<1x4x4x1xf32>, tensor<1x4x4x1xf32>) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<1x4x4x1xf32>, tensor<f32>) -> tensor<1x4x1xf32>
  %1 = "stablehlo.reduce_window"(%x, %zero) ({ ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %r = stablehlo.maximum %a, %b : tensor<f32>
    stablehlo.return %r : tensor<f32>
  }) {window_dimensions = array<i64: 1, 2, 2, 1>, window_strides = array<i64: 1, 2, 2, 1>} : (tensor<1x4x4x1xf32>, tensor<f32>) -> tensor<1x2x2x1xf32>
  %2 = "stablehlo.select_and_scatter"(%x, %1, %zero) ({ ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %r = stablehlo.compare GE, %a, %b : (tensor<f32>, tensor<f32>) -> tensor<i1>
    stablehlo.return %r : tensor<i1>
  }, { ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %r = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %r : tensor<f32>
  }) {window_dimensions = array<i64: 1, 2, 2, 1>, window_strides = array<i64: 1, 2, 2, 1>}
    : (tensor<1x4x4x1xf32>, tensor<1x2x2x1xf32>, tensor<f32>) -> tensor<1x4x4x1xf32>
  %3 = "stablehlo.sort"(%x) ({ ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %r = stablehlo.compare LT, %a, %b : (tensor<f32>, tensor<f32>) -> tensor<i1>
    stablehlo.return %r : tensor<i1>
  }) {dimension = 2 : i64, is_stable = true} : (tensor<1x4x4x1xf32>) -> tensor<1x4x4x1xf32>
  %4 = "stablehlo.map"(%x) ({ ^bb0(%a: tensor<f32>):
    %r = stablehlo.tanh %a : tensor<f32>
    stablehlo.return %r : tensor<f32>
  }) {dimensions = array<i64: 0, 1, 2, 3>} : (tensor<1x4x4x1xf32>) -> tensor<1x4x4x1xf32>
  return %0, %1, %2, %3, %4 : tensor<1x4x1xf32>, tensor<1x2x2x1xf32>, tensor<1x4x4x1xf32>, tensor<1x4x4x1xf32>, tensor<1x4x4x1xf32>
}
// -----
func.func @main(%x: tensor<5x3xf32>, %rows: tensor<2x1xi32>) -> tensor<5x3xf32> {
  %0 = "stablehlo.gather"(%x, %rows) {slice_sizes = array<i64: 1, 3>,
    dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>}
    : (tensor<5x3xf32>, tensor<2x1xi32>) -> tensor<2x3xf32>
  %1 = "stablehlo.scatter"(%x, %rows, %0) ({ ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %r = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %r : tensor<f32>
  }) {scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1], inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}
    : (tensor<5x3xf32>, tensor<2x1xi32>, tensor<2x3xf32>) -> tensor<5x3xf32>
  return %1 : tensor<5x3xf32>
}
// -----
func.func @main(%x: tensor<4xf32>, %p: tensor<i1>, %i: tensor<i32>) -> tensor<4xf32> {
  %y = stablehlo.tanh %x : tensor<4xf32>
  %0 = "stablehlo.if"(%p) ({ stablehlo.return %x : tensor<4xf32> }, { stablehlo.return %y : tensor<4xf32> }) : (tensor<i1>) -> tensor<4xf32>
  %1 = "stablehlo.case"(%i) ({ stablehlo.return %0 : tensor<4xf32> }, { stablehlo.return %y : tensor<4xf32> }) : (tensor<i32>) -> tensor<4xf32>
  %2 = stablehlo.composite "my.curve" %1 {decomposition = @curve} : (tensor<4xf32>) -> tensor<4xf32>
  return %2 : tensor<4xf32>
}
func.func private @curve(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = stablehlo.tanh %x : tensor<4xf32>
  return %0 : tensor<4xf32>
}
// -----
func.func @main(%x: tensor<4xf32>, %start: tensor<i32>) -> tensor<4xf32> {
  %one = stablehlo.constant dense<1> : tensor<i32>
  %0:2 = stablehlo.while(%i = %start, %y = %x) : tensor<i32>, tensor<4xf32> cond {
    %more = stablehlo.compare GT, %i, %one : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %j = stablehlo.subtract %i, %one : tensor<i32>
    %z = stablehlo.tanh %y : tensor<4xf32>
    stablehlo.return %j, %z : tensor<i32>, tensor<4xf32>
  }
  return %0#1 : tensor<4xf32>
}
// -----
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = stablehlo.custom_call @Sharding(%x) : (tensor<4xf32>) -> tensor<4xf32>
  %1 = stablehlo.tanh %0 : tensor<4xf32>
  return %1 : tensor<4xf32>
}
// -----
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = stablehlo.custom_call @my_kernel(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}
// -----
func.func @main(%x: tensor<1x4x1xf32>, %rows: tensor<2x1xi32>) -> (tensor<2x2xf32>, tensor<1x3x1xf32>, tensor<2x1xf32>, tensor<i32>) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %w = stablehlo.constant dense<0.5> : tensor<2x1x1xf32>
  %square = stablehlo.constant dense<2> : tensor<2xi32>
  %zeros = stablehlo.constant dense<0> : tensor<2xi32>
  %ones = stablehlo.constant dense<1> : tensor<2xi32>
  %pads = stablehlo.constant dense<0> : tensor<1x2xi32>
  %0 = stablehlo.dynamic_reshape %x, %square : (tensor<1x4x1xf32>, tensor<2xi32>) -> tensor<2x2xf32>
  %1 = stablehlo.real_dynamic_slice %0, %zeros, %ones, %ones : (tensor<2x2xf32>, tensor<2xi32>, tensor<2xi32>, tensor<2xi32>) -> tensor<1x1xf32>
  %2 = stablehlo.dynamic_broadcast_in_dim %1, %square, dims = [0, 1] : (tensor<1x1xf32>, tensor<2xi32>) -> tensor<2x2xf32>
  %3 = stablehlo.dynamic_pad %1, %zero, %ones, %zeros, %zeros : (tensor<1x1xf32>, tensor<f32>, tensor<2xi32>, tensor<2xi32>, tensor<2xi32>) -> tensor<2x2xf32>
  %4 = stablehlo.dynamic_iota %square, dim = 0 : (tensor<2xi32>) -> tensor<2x2xf32>
  %5 = stablehlo.add %2, %3 : tensor<2x2xf32>
  %6 = stablehlo.add %4, %5 : tensor<2x2xf32>
  %7 = "stablehlo.dynamic_conv"(%x, %w, %pads) {dimension_numbers = #stablehlo.conv<[b, 0, f]x[0, i, o]->[b, 0, f]>,
    batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (tensor<1x4x1xf32>, tensor<2x1x1xf32>, tensor<1x2xi32>) -> tensor<1x3x1xf32>
  %8 = "stablehlo.dynamic_gather"(%0, %rows, %ones)
    {dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>}
    : (tensor<2x2xf32>, tensor<2x1xi32>, tensor<2xi32>) -> tensor<2x1xf32>
  %9 = stablehlo.get_dimension_size %x, dim = 1 : (tensor<1x4x1xf32>) -> tensor<i32>
  return %6, %7, %8, %9 : tensor<2x2xf32>, tensor<1x3x1xf32>, tensor<2x1xf32>, tensor<i32>
}
// -----
func.func @main(%low: tensor<f32>, %high: tensor<f32>, %state: tensor<2xui64>) -> (tensor<4xf32>, tensor<4xui32>) {
  %shape = stablehlo.constant dense<4> : tensor<1xi64>
  %0 = stablehlo.rng %low, %high, %shape, distribution = UNIFORM : (tensor<f32>, tensor<f32>, tensor<1xi64>) -> tensor<4xf32>
  %next, %1 = stablehlo.rng_bit_generator %state, algorithm = THREE_FRY : (tensor<2xui64>) -> (tensor<2xui64>, tensor<4xui32>)
  return %0, %1 : tensor<4xf32>, tensor<4xui32>
}
// -----
// These operators are deprecated. Some are rewritten before the import.
func.func @main(%a: tensor<2x2xf32>, %i: tensor<2xi32>) -> (tensor<2x2xf32>, tensor<3x2x2xf32>, tensor<2x2xf32>, tensor<2x2xf32>) {
  %0 = stablehlo.dot %a, %a : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  %1 = stablehlo.broadcast %a, sizes = [3] : (tensor<2x2xf32>) -> tensor<3x2x2xf32>
  %2 = stablehlo.einsum %a, %a, config = "ab,bc->ac" : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  %3 = "stablehlo.torch_index_select"(%a, %i) {dim = 0 : i64, batch_dims = 0 : i64} : (tensor<2x2xf32>, tensor<2xi32>) -> tensor<2x2xf32>
  return %0, %1, %2, %3 : tensor<2x2xf32>, tensor<3x2x2xf32>, tensor<2x2xf32>, tensor<2x2xf32>
}
