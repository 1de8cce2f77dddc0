"""What autocast knows of JAX's primitives. Any other runs as it was traced."""

CAST = "convert_element_type"
SAME_VALUES = {
    *(CAST, "moved", "copy", "name", "stop_gradient", "sharding_constraint", "reshard"),
    *("reshape", "squeeze", "expand_dims", "transpose", "broadcast_in_dim", "rev"),
}
"""Each element of the result is one of the operand's, but for rounding."""
MOVES = {
    *SAME_VALUES,
    *("slice", "dynamic_slice", "split", "unstack", "concatenate", "stack", "pad", "select_n"),
    "dynamic_update_slice",
}
ARITHMETIC = {"add", "sub", "mul", "div", "neg", "max", "min", "abs", "clamp"}
COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
SELECTIONS = {"top_k", "sort", "argmax", "argmin", "approx_top_k"}
EXPONENTIALS = {"exp", "exp2"}
CONTRACTIONS = {"dot_general", "conv_general_dilated", "ragged_dot_general"}
SUMS = {
    *("reduce_sum", "reduce_prod", "reduce_window_sum", "cumsum", "cumprod", "cumlogsumexp"),
    *("scatter-add", "scatter-sub", "scatter-mul", "scatter_add", "scatter_sub", "scatter_mul"),
    *("psum", "psum_invariant", "reduce_scatter"),
}

NARROW = {
    *MOVES,
    *ARITHMETIC,
    *("tanh", "logistic", "erf", "erfc", "square", "integer_pow"),
    *("reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min"),
}
"""Those that lose no more than a rounding in BF16, and so follow their operands there."""
ELEMENTWISE = {
    *NARROW,
    *EXPONENTIALS,
    *("expm1", "log", "log1p", "sqrt", "rsqrt", "pow", "sin", "cos", "rem", "floor", "iota"),
    *("add_any", "one_minus_square", "tile", "pvary"),
}
"""Those that can run in any float dtype, and add nothing up."""
