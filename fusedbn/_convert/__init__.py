"""Model conversion: run the BatchNorm layers on the kernels, and fuse what follows them.

`source` finds a function's syntax tree, `rewrite` routes its calls and additions through a `deferral.Run`,
and `methods` keeps the results. `attachment` makes one module call them, and `swap` does so for a model.
"""

import torch

from fusedbn._convert.attachment import unpickle
from fusedbn._convert.report import explain
from fusedbn._convert.swap import convert, revert

# Stored pickles name fusedbn._convert.unpickle(stock_class, synchronised): it must never move or change.
unpickle.__module__ = __name__
# It only makes an empty module, of a class that the caller of torch.load has to allow.
torch.serialization.add_safe_globals([unpickle])

__all__ = ["convert", "explain", "revert"]
