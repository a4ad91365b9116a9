"""BatchNorm in three steps: a producer gives moments, `finish` makes coefficients, a consumer applies them.

`source` says where the statistics come from, `value` takes the first two steps, and `consumer` gives the
third its backward. `layer` takes all three in one launch. `portable` is the same in ATen operations.
"""

from fusedbn._norm.kernels import layer_kernels
from fusedbn._norm.layer import normalize, synchronised
from fusedbn._norm.source import Exchange, Source, check_source, exchange_within, takes_steps_apart
from fusedbn._norm.value import Normalized, moments, normalized, why_stored
from fusedbn._ops.operands import Operands, Running
