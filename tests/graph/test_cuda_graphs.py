"""The option "cuda_graphs", with Inductor and without."""

import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fusedbn._graph.cuda_graphs import move_buffers_in_place
from tests import backends
from tests.graph.support import Block, Compiled, assert_same_step, batch, rows, twins, widest
from tests.graph.test_consumers import everything

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("any_size", "without_tf32")]

GRAPHS = {"cuda_graphs": True}


def checkpointed(m, x):
    return checkpoint(everything, m, x, use_reentrant=False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variant", "form"),
    [
        *itertools.product(["training", "checkpointed", "with another option"], ["alone", "inductor"]),
        ("eval", "alone"),  # Beside Inductor, eval is left to it.
    ],
)
def test_steps_are_replayed_and_right(variant, form, kernels):
    stock, model = twins(Block(everything).train(variant != "eval"), kernels, widest(kernels))
    model.function = checkpointed if variant == "checkpointed" else everything
    others = {"layout_optimization": False} if variant == "with another option" else {}
    compiled, launches = Compiled(model, form, GRAPHS | others), []
    for _ in range(6):
        torch.compiler.cudagraph_mark_step_begin()
        launches.append(backends.launches())
        assert_same_step(stock, compiled, rows(kernels))
        for twin in (stock, model):
            twin.wide.weight.data.mul_(-0.9)
    assert backends.launches() == launches[-2], "the last steps were not replayed"
    assert len(compiled.sites) == 4


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["alone", "inductor"])
@torch.no_grad()
def test_other_sizes_and_new_parameters(form, kernels):
    stock, model = twins(Block(everything), kernels, widest(kernels))
    compiled = Compiled(model, form, GRAPHS)
    for size in (3, 3, 3, 4, 4, 4, 3):
        x = rows(kernels, size)
        torch.testing.assert_close(compiled(x), stock(x), rtol=2e-4, atol=2e-4)
        for twin in (stock, model) if size == 4 else ():
            twin.bn.bias = torch.nn.Parameter(twin.bn.bias.flip(0))
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=2e-4, atol=2e-4)


@pytest.mark.gpu
def test_a_graph_that_cannot_be_captured_runs_as_it_is(kernels):
    stock, model = twins(Block(lambda m, x: m.bn(x).relu().cpu().to(x.device) + x), kernels)
    compiled = Compiled(model, "alone", GRAPHS)
    for _ in range(3):
        assert_same_step(stock, compiled, batch(kernels))


@pytest.mark.may_use_aten
def test_on_a_cpu_it_changes_nothing(kernels):
    stock, model = twins(Block(everything), "cpu")
    assert_same_step(stock, Compiled(model, "alone", GRAPHS), rows("cpu"))


@pytest.mark.parametrize("calls", [1, 2])
def test_buffers_move_in_place_and_once_for_each_call(calls, kernels):
    stock, model = twins(Block(lambda m, x: m.bn(m.bn(x).sin() if calls == 2 else x)), kernels)
    changed = []

    def forward(module, inputs):
        move_buffers_in_place(module)
        changed.extend(node for node in module.graph.nodes if "_only_clone_these_bases" in node.kwargs)
        return torch._functorch.aot_autograd.make_boxed_func(module)

    compiled = Compiled(model, "traced")
    compiled.compiler = torch._dynamo.backends.common.aot_autograd(
        fw_compiler=forward, keep_inference_input_mutations=True
    )
    for _ in range(2):
        assert_same_step(stock, compiled, batch(kernels))
    assert len(changed) == 1


@pytest.mark.launches_nothing
def test_the_option_is_a_flag(kernels):
    with pytest.raises(Exception, match='"cuda_graphs" must be True or False'):
        torch.compile(torch.sin, backend="fusedbn", options={"cuda_graphs": "yes"})(torch.ones(1))
