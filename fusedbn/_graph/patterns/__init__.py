"""The patterns. `batch_norm` starts a site. Each of the others takes a site and gives a larger one.

A pattern gives None where the graph holds something else, and raises `Mismatch` where one of its conditions
fails. It need not ask whether the nodes may move: `rewrite` does, after each step.

Once the sites are replaced and the memory format is settled, the *endings* look at how each result is used.
They change its call, and the graph, themselves.
"""

from collections.abc import Callable

from fusedbn._graph.effects import Memory
from fusedbn._graph.patterns import (
    activation,
    affine,
    average_pool,
    fusable_followers,
    gate,
    max_pool,
    plane_mean,
    product,
    residual,
    second_norm,
    used_twice,
)
from fusedbn._graph.patterns.fused_call import FusedCall
from fusedbn._graph.site import Site

Pattern = Callable[[Site, Memory], Site | None]
Ending = Callable[[FusedCall, Memory], None]

# Each is applied, in this order, for as long as it matches.
DOWNSTREAM: tuple[Pattern, ...] = (affine.after, residual.match, activation.match)
UPSTREAM: tuple[Pattern, ...] = (activation.before, affine.before, product.match)
# Each is applied to every call before the next is. The last needs the users as the others leave them.
ENDINGS: tuple[Ending, ...] = (
    max_pool.match,
    average_pool.match,
    plane_mean.match,
    gate.match,
    second_norm.match,
    fusable_followers.match,
    used_twice.match,
)
