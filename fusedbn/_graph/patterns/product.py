"""A convolution or a Linear before the BatchNorm. Its bias folds, and the product may never be stored."""

from torch import nn

from fusedbn._convert.patches import replaced_part
from fusedbn._graph.effects import Memory
from fusedbn._graph.nodes import REQUIRED, bind, nodes_in, operation, tensor
from fusedbn._graph.patterns.affine import has_shift
from fusedbn._graph.site import Mismatch, Site

_MODULES = {"conv1d": nn.Conv1d, "conv2d": nn.Conv2d, "conv3d": nn.Conv3d, "linear": nn.Linear}
_MODULES |= {f"conv_transpose{rank}d": getattr(nn, f"ConvTranspose{rank}d") for rank in (1, 2, 3)}
_GEOMETRY = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_TRANSPOSED_GEOMETRY = {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}


def match(site: Site, memory: Memory) -> Site | None:
    node, name = site.input, operation(site.input) or ""
    if site.product is not None or name not in _MODULES:
        return None
    # A shift joins the product's bias in the statistics' type, which a 16-bit product would refuse.
    if has_shift(site) and site.output.element_size() == 2:
        return None
    if site.leader() is None:
        raise Mismatch(f"the result of {name} has other uses")
    if patch := replaced_part(_MODULES[name]):
        raise Mismatch(f"{patch} is patched")
    settings = {} if name == "linear" else _TRANSPOSED_GEOMETRY if "transpose" in name else _GEOMETRY
    given = bind(node, input=REQUIRED, weight=REQUIRED, bias=None, **settings)
    if given is None or any(tensor(operand) is None for operand in node.all_input_nodes):
        return None
    input, weight = tensor(given["input"]), tensor(given["weight"])
    geometry = tuple(given[key] for key in settings)
    # Otherwise BatchNorm's channels are not the product's.
    if input is None or weight is None or input.dim() != weight.dim() or nodes_in(geometry):
        return None
    return site.joined(node, input=given["input"], product=(given["weight"], given["bias"], geometry))
