"""A never-stored 1x1 convolution that widens, as the consumer of the norm before it: a bottleneck's last."""

import math

from torch import Tensor

from fusedbn._fusions import conv1x1
from fusedbn._fusions.deferred import Deferred, defer
from fusedbn._fusions.planes import require_planes
from fusedbn._fusions.product import Convolution, Geometry, Produced, convolution_after
from fusedbn._graph.nodes import usual_size
from fusedbn._graph.site import FusedCall
from fusedbn._norm import Operands, Source
from fusedbn._ops.activations import RELU, Activation
from fusedbn._ops.checks import per_dimension
from fusedbn._ops.operands import replaced


def _takes(weight: Tensor, geometry: Geometry) -> bool:
    is_1x1 = weight.numel() == weight.size(0) * weight.size(1)
    return is_1x1 and weight.size(0) > weight.size(1) and max(per_dimension(geometry.stride)) == 1


def is_faster(rows: int, inputs: int, activation: Activation) -> bool:
    """From `python tools/sweep_convolution.py inputs` on an H100.

    It saves a pass, and costs arithmetic in every block that loads a tile. A wide result has many of them.
    """
    return activation == RELU and inputs <= 64 and rows * inputs >= 2**25


def match(call: FusedCall) -> None:
    if call.consumer or not call.needs_kernels or (found := convolution_after(call, call.node)) is None:
        return
    (user, weight, geometry), output = found, call.output
    after = call.others.get(user)
    if after is None or after.outcome.stores_product or not _takes(weight, geometry):
        return
    rows = usual_size(math.prod([output.size(0), *output.shape[2:]]))
    if output.dtype != after.output.dtype or not is_faster(rows, weight.size(1), call["activation"]):
        return
    require_planes(call, "a 1x1 convolution", conv1x1.conv1x1_kernels)
    call.require_free_path([user])
    call.extend(defer, "the 1x1 convolution after it", defer_for="convolution")


def load(held: Deferred, convolution: Convolution, operands: Operands, source: Source) -> Produced | None:
    value, (weight, geometry, _, dtype) = held.normalized, convolution
    if value is None or held.gate is not None or held.value.dtype != dtype:
        return None
    if operands.pre_scale is not None or not _takes(weight, geometry):
        return None
    produced = conv1x1.produce(convolution, operands, source)
    return None if produced is None else (produced[0], replaced(source, input_norm=value))
