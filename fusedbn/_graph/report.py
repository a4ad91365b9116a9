"""What became of each BatchNorm of a graph."""

import re
from dataclasses import dataclass

from torch import fx

from fusedbn._report import Site


@dataclass(frozen=True)
class Outcome(Site):
    """One BatchNorm of a graph. `reason` says why it is not fused, or why no more is fused with it."""

    fused: bool = False
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    ending: tuple[str, ...] = ()
    stores_product: bool = True
    operators: tuple[str, ...] = ()

    @property
    def pattern(self) -> str:
        if not self.fused:
            return "not fused"
        parts = [
            *self.before,
            "BatchNorm",
            *self.after,
            *["add"] * self.residual,
            self.activation,
            *self.ending,
        ]
        if not self.stores_product:
            parts[0] = f"{parts[0]} (never stored)"
        return " + ".join(filter(None, parts))


def layer_name(node: fx.Node) -> str:
    """The layer's name in the model, from the way in which Dynamo reached it, or else its tensors."""
    for path, _ in reversed(node.meta.get("nn_module_stack", {}).values()):
        names = re.findall(r"\w+", re.sub(r"\b(L|G|getattr|_modules)\b", "", path))
        if len(names) > 1 and "conversion" not in names:
            return ".".join(names[1:])
    for tensor in node.all_input_nodes:
        if found := re.search(r"_modules_(.+)_(?:parameters|buffers)_", tensor.name):
            return found[1].replace("_modules_", ".")
    return node.name
