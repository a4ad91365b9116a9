"""Replays a graph without Inductor, on the trees of CUDA graphs that `mode="reduce-overhead"` uses.

PyTorch's backend "cudagraphs" does that too, but copies every parameter and buffer in each step.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fusedbn._graph.nodes import higher_order_name, operator_name
from fusedbn._torch import boxed


def run_as_cuda_graphs(module: fx.GraphModule, inputs: Sequence[Any], trees: Any) -> Callable[..., Any]:
    """`trees` is what `_torch.cuda_graph_trees` gives."""
    devices: list[int] = []  # that of forward's graph, unless forward cannot be captured

    def capture(part: fx.GraphModule, examples: list, backward: bool = False, inference: bool = False) -> Any:
        move_buffers_in_place(part)
        run = trees.boxed_nop(part, examples)
        # The trees themselves look at the inputs that are changed, when they run.
        is_possible = (bool(devices) or not backward) and not trees.check_for_skip(part, len(examples))
        if is_possible:
            devices.append(trees.get_device_index(part))
            run = trees.cudagraphify_impl(
                run,
                examples,
                range(trees.count_tangents(part)) if backward else trees.get_static_input_idxs(0),
                device_index=devices[-1],
                is_backward=backward,
                is_inference=inference,
                placeholders=trees.get_placeholder_info(part.graph),
                mutated_input_idxs=trees.find_input_mutations(part.graph),
                stack_traces=trees.get_stack_traces(part),
            )

        def call(arguments: list[Any]) -> Any:
            if devices and not is_possible:  # Or the trees would keep this step's memory for backward.
                trees.get_manager(devices[0]).set_to_running_backward()
            return run(arguments)

        return boxed(call)

    return trees.aot_autograd(
        fw_compiler=capture,
        bw_compiler=functools.partial(capture, backward=True),
        inference_compiler=functools.partial(capture, inference=True),
        keep_inference_input_mutations=True,
    )(module, inputs)


def move_buffers_in_place(module: fx.GraphModule) -> None:
    """A traced operator changes copies of its buffers, which the graph copies back: 6 launches a norm."""
    for node in module.graph.nodes:
        buffers = node.kwargs.get("_all_bases") if higher_order_name(node.target) else None
        if buffers and all(_has_no_other_reader(buffer, node) for buffer in buffers):
            node.update_kwarg("_only_clone_these_bases", ())  # A copy onto itself then launches nothing.
    module.recompile()


def _has_no_other_reader(buffer: fx.Node, node: fx.Node) -> bool:
    others = [user for user in buffer.users if user is not node]
    writes = [user for user in others if operator_name(user.target) == "aten::copy_"]
    return buffer.op == "placeholder" and all(user in writes and user.args[0] is buffer for user in others)
