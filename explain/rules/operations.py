"""The families of operations that LibraGrad and DeepLIFT have rules for, by `Call.name`."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: Functions of one element for which f(cx) = c f(x) when c > 0, so that f(x) = x f'(x).
HOMOGENEOUS = names("relu leaky_relu prelu rrelu abs absolute")
#: Functions of one element that level off. Multiplied into another branch, they act as gates.
SATURATING = names("sigmoid expit hardsigmoid tanh erf erfc ndtr softsign relu6 hardtanh")
#: The other functions of one element that are finite at zero.
ACTIVATIONS = names(
    "gelu silu mish hardswish elu selu celu softplus log_sigmoid tanhshrink softshrink hardshrink "
    "threshold clamp clip clamp_min clamp_max exp expm1 log1p sqrt square pow rpow"
)
#: Functions of one element that have a pole at zero.
SINGULAR = names("rsqrt reciprocal log log2 log10 rdiv rtruediv")
#: Constant on either side of zero, as in `sign(x) * sqrt(abs(x))`.
SIGNS = names("sign sgn")

#: Linear in each of their factors.
PRODUCTS = names("mul multiply matmul rmatmul mm bmm mv dot inner outer tensordot einsum")
#: A product of an input and a weight, and then a bias.
WEIGHTED = names(
    "linear convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
)
QUOTIENTS = names("div divide truediv true_divide")
SOFTMAXES = names("softmax safe_softmax log_softmax")

MAXIMA = names(
    "max amax maximum max_pool1d max_pool2d max_pool3d max_pool1d_with_indices "
    "max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool1d adaptive_max_pool2d "
    "adaptive_max_pool3d adaptive_max_pool1d_with_indices adaptive_max_pool2d_with_indices "
    "adaptive_max_pool3d_with_indices"
)
MINIMA = names("min amin minimum")
LENGTHS = names("norm linalg_norm linalg_vector_norm")
#: These read only a tensor's shape and type.
SHAPED_LIKE = names(
    "new_empty new_empty_strided new_zeros new_ones new_full empty_like zeros_like ones_like "
    "full_like"
)
