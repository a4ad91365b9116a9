"""What is known of operations, by the names that `nodes.operation` gives."""

from fusedbn.extensions.sources import NAMESPACE

# The operations of fusedbn's own layers, of the call that replaces a site, and of a checkpointed region.
OWN_LAYER, FUSED, CHECKPOINT = f"{NAMESPACE}::normalize", "a fused BatchNorm", "checkpoint"
CONSUMER = "a fused operation"  # a later call that takes a site's result. It changes no argument.
OPERATION = "fusedbn_operation"  # in the `meta` of each call that the backend adds


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _ranked(text: str) -> frozenset[str]:
    return frozenset(f"{name}{rank}d" for name in text.split() for rank in (1, 2, 3))


# They read a tensor's description, and no element.
QUERIES = _names("getattr size dim numel stride is_contiguous is_floating_point element_size")
# Of their tensor they use no more than its shape, type and device.
FOR_SHAPE_ALONE = _names("size dim numel new_empty")
# Each element of the result depends on the same element of the arguments.
ELEMENTWISE = _names(
    "add sub mul div neg pow abs exp log sqrt rsqrt square clamp clamp_min clamp_max maximum minimum sigmoid "
    "tanh softplus hardtanh hardsigmoid relu relu6 leaky_relu prelu elu selu celu gelu silu mish hardswish"
)
# In place, they change values and nothing else.
FILLS = _names("setitem copy fill zero masked_fill bernoulli uniform normal dropout dropout2d")
CONVOLUTIONS = _ranked("conv")
# Inductor cannot look into them.
OPAQUE = CONVOLUTIONS | {"conv_transpose2d", "linear", FUSED, CONSUMER, OWN_LAYER}
POOLS = _ranked("avg_pool max_pool adaptive_avg_pool adaptive_max_pool")
# They give new memory, or their first argument if in place, and the same values in any memory format.
FOR_ANY_FORMAT = ELEMENTWISE | CONVOLUTIONS | POOLS
FOR_ANY_FORMAT |= _names("conv_transpose2d conv_transpose3d batch_norm cat mean sum interpolate pad")
# They change no argument unless their spelling says so.
WITHOUT_HIDDEN_WRITES = FOR_ANY_FORMAT | FILLS | _ranked("conv_transpose")
WITHOUT_HIDDEN_WRITES |= _names(
    "item getitem linear matmul clone contiguous to float view reshape flatten permute transpose squeeze "
    "unsqueeze expand expand_as chunk split new_empty group_norm layer_norm softmax half bfloat16 double "
    "type_as zeros_like ones_like full_like empty_like unbind narrow stack t as_strided"
)
