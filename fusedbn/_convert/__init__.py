"""Model conversion: swap the BatchNorm layers, and fuse what follows them.

`source` finds a method's syntax tree, `rewrite` routes its calls and additions through a `deferral.Run`,
`classes` puts the rewritten methods in a subclass, and `swap` gives each module its new class.
"""

from fusedbn._convert.classes import unpickle
from fusedbn._convert.report import explain
from fusedbn._convert.swap import convert, revert

# Stored pickles name fusedbn._convert.unpickle(stock_class, synchronised): it must never move or change.
unpickle.__module__ = __name__

__all__ = ["convert", "explain", "revert"]
