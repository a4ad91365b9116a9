"""A result with several uses, as at a shortcut.

The last use gets it under a second name. Backward is then given two gradients, and adds them as it loads.
"""

import inspect
import operator

from torch import fx

from fusedbn._graph.nodes import nodes_in, operation, tensor
from fusedbn._graph.operations import FOR_ANY_FORMAT, FOR_SHAPE_ALONE, OPAQUE
from fusedbn._graph.site import FusedCall
from fusedbn._norm import normalize
from fusedbn._norm.projection import recomputes

CONSUMERS = {"twice": normalize}


def match(call: FusedCall) -> None:
    node, consumer = call.node, call.consumer or normalize
    users = sorted(user for user in node.users if operation(user) not in FOR_SHAPE_ALONE)
    uses = nodes_in([(user.args, user.kwargs) for user in users]).count(node)
    takes_two = uses >= 2 and "twice" in inspect.signature(consumer).parameters
    if not takes_two or not call.output.requires_grad or not call.memory.is_only_read(node):
        return
    # Inductor would add the gradients of opaque users in a pass of its own, and fuses the add with others.
    known = OPAQUE if call.inductor else OPAQUE | FOR_ANY_FORMAT
    if not all(operation(user) in known and _passes_gradient(user) for user in users):
        return
    # The kernels of a product that is not stored have no room for it while they compute the activation again.
    if not call.outcome.stores_product and recomputes(call.operands):
        return
    call.extend(consumer, "two gradients", reason=call.outcome.reason, twice=True)
    others, last = list(node.users), users[-1]
    with node.graph.inserting_before(node.next):
        first, second = (node.graph.call_function(operator.getitem, (node, place)) for place in range(2))
    for name in (first, second):
        name.meta["example_value"] = call.output
        call.memory.note(name)
    for user in others:
        user.replace_input_with(node, first)
    if last.kwargs.get("residual") is first:  # its input may be another use
        last.update_kwarg("residual", second)
    else:
        last.replace_input_with(first, second)
    node.meta["example_value"] = (call.output, call.output)


def _passes_gradient(user: fx.Node) -> bool:
    """A call that has two names already gives a pair."""
    return bool(user.kwargs.get("twice")) or ((value := tensor(user)) is not None and value.requires_grad)
