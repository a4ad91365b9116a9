"""BatchNorm in three steps: a producer gives moments, `finish` makes coefficients, a consumer applies them.

`source` says where the statistics come from, `value` takes the first two steps, and `consumer` gives the
third its backward. `layer` takes all three in one launch. `portable` is the same in ATen operations.
"""

from fusedbn._norm.exchange import Exchange, exchange_named, exchange_within
from fusedbn._norm.kernels import layer_kernels
from fusedbn._norm.layer import normalize
from fusedbn._norm.one_node import normalize_as_one_node
from fusedbn._norm.source import Source, check_source, takes_steps_apart
from fusedbn._norm.value import Normalized, moments, normalized, why_stored
from fusedbn._ops.operands import Operands, Running
