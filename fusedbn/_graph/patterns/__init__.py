"""The patterns. `batch_norm` starts a site. Each of the others takes a site and gives a larger one.

A pattern gives None where the graph holds something else, and raises `Mismatch` where one of its conditions
fails. It need not ask whether the nodes may move: `rewrite` does, after each step.
"""

from collections.abc import Callable

from fusedbn._graph.effects import Memory
from fusedbn._graph.patterns import activation, affine, product, residual
from fusedbn._graph.site import Site

Pattern = Callable[[Site, Memory], Site | None]

# Each is applied, in this order, for as long as it matches.
DOWNSTREAM: tuple[Pattern, ...] = (affine.after, residual.match, activation.match)
UPSTREAM: tuple[Pattern, ...] = (affine.before, product.match)
