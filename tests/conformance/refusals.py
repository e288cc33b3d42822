"""The operator tests that are expected to be refused, by name. Any other refusal fails, and so does a stale entry."""

_BITS_OF_FLOAT64 = "bitcast_float64_to_int64 bitcast_int64_to_float64"


def _names(*groups):
    return {f"test_{name}" for group in groups for name in group.split()}


ON_TARGET = {
    "stablehlo": set(),
    "hexagon": _names(_BITS_OF_FLOAT64),
    "adreno": _names(_BITS_OF_FLOAT64),
    "tosa": _names(
        # TOSA can't see the bits of a float.
        _BITS_OF_FLOAT64,
        "bitcast_float32_to_int32 bitcast_int32_to_float32 bitcast_2d_float32_to_int32 bitcast_scalar_float32_to_int32",
        # It has no empty tensors.
        "constantofshape_int_shape_zero reshape_allowzero_reordered shape_start_greater_than_end",
        "slice_start_out_of_bounds split_zero_size_splits_opset13 split_zero_size_splits_opset18 tril_zero triu_zero",
        "reduce_l1_empty_set reduce_l2_empty_set reduce_log_sum_empty_set reduce_log_sum_exp_empty_set",
        "reduce_max_empty_set reduce_min_empty_set reduce_prod_empty_set reduce_sum_square_empty_set",
        "reduce_sum_empty_set reduce_sum_empty_set_non_reduced_axis_zero",
        # It has no rank above 6.
        "nllloss_NCd1d2d3d4d5_mean_weight nllloss_NCd1d2d3d4d5_none_no_weight",
        "sce_NCd1d2d3d4d5_mean_weight sce_NCd1d2d3d4d5_mean_weight_log_prob",
        "sce_NCd1d2d3d4d5_none_no_weight sce_NCd1d2d3d4d5_none_no_weight_log_prob",
    ),
}

# The lists below cover only the cases that the tests pick.
ON_QNN = _names(
    # The HTP has no infinity and no NaN.
    "cast_DOUBLE_to_FLOAT16 castlike_DOUBLE_to_FLOAT16 isinf_positive",
    # It has no shapes that depend on data.
    "compress_negative_axis nonmaxsuppression_two_classes nonzero_example unique_not_sorted_without_axis",
    # It has no uint32, and no integer arithmetic without scales.
    "mul_uint64 sub_uint64 convinteger_without_padding",
    # Qualcomm's compiler refuses these.
    "maxpool_2d_uint8 qlinearconv",
)

# These tests open every dimension, even one such as a kernel's size, which an operator needs as a number.
WITH_OPEN_DIMENSIONS = _names(
    "dft_irfft_opset19 gathernd_example_int32 lstm_batchwise unique_sorted_with_negative_axis"
)
WITH_BOUNDS = WITH_OPEN_DIMENSIONS | _names(
    "attention_4d_attn_mask_bool_4d convinteger_with_padding convtranspose_pad det_2d eyelike_with_dtype",
    "resize_downsample_sizes_cubic_antialias tfidfvectorizer_tf_onlybigrams_skip5",
    # The bounds are 2 above the stored sizes, and these operators don't accept such shapes.
    "affine_grid_2d basic_deform_conv_with_padding col2im_5d conv_with_strides_no_padding",
    "depthtospace_crd_mode_example gridsample_volumetric_nearest_align_corners_1 gru_batchwise",
    "nonmaxsuppression_suppress_by_IOU reshape_reordered_all_dims rnn_seq_length roialign_aligned_true",
)
