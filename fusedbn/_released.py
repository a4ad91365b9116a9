"""Private modules that are gone, but that users' copies of released `models/` files or their pickles name.

`fusedbn._batch_norm`, `_batch_renorm` and `_sync` still hold what those files take from them. Nothing in the
project itself uses this module.
"""

import sys
from collections import namedtuple
from types import ModuleType

from torch import Tensor

from fusedbn._assumptions import Assumptions
from fusedbn._norm import Source, normalize
from fusedbn._norm.backward_alone import batch_norm_backward
from fusedbn._ops import operands as current
from fusedbn._ops.linear import linear

Operands = namedtuple("Operands", "input residual weight bias pre_scale pre_bias", defaults=[None] * 5)  # type: ignore[misc]


def run_scaled_batch_norm(operands: Operands, running: current.Running, training: bool, eps: float) -> Tensor:
    return normalize(current.Operands(**operands._asdict()), Source(running, training, eps))


OLD_MODULES: dict[str, dict[str, object]] = {
    "fusedbn._graph.source": {"Assumptions": Assumptions},
    "fusedbn._graph.source.assumptions": {"Assumptions": Assumptions},
    "fusedbn._normalize": {"run_scaled_batch_norm": run_scaled_batch_norm},
    "fusedbn._reductions": {"batch_norm_backward": batch_norm_backward},
    "fusedbn.extensions.linear": {"linear": linear},
    "fusedbn.extensions.portable": {"Operands": Operands},
}


def provide_old_modules() -> None:
    for name, contents in OLD_MODULES.items():
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(contents)
        package, _, last = name.rpartition(".")
        setattr(sys.modules[package], last, module)
