"""What users copied from a release or stored with it. Those files never change.

Those of the first release (commit c175f99) are in this folder, and those of commit 0674abe in second/.
"""

import importlib
import json
import re
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import fusedbn
from fusedbn._bench.checking.check import check
from fusedbn._bench.cli import main
from fusedbn._bench.reporting import results
from tests.convert.helpers import randomise
from tests.harness.support import case_of
from tests.oracle import assert_near
from tests.released import make_pickles as first
from tests.released.network import network
from tests.released.second.make_pickles import IMAGE, TASKS, WRITTEN, problem_of, written_model

HERE = Path(__file__).parent

pytestmark = pytest.mark.usefixtures("without_tf32")


def copied_model(name):
    return importlib.import_module(f"tests.released.models.{name}").ModelNew


def reference_model(name):
    if name in WRITTEN:
        return problem_of(name).Model(*problem_of(name).get_init_inputs())
    if name not in TASKS:
        return network()
    module = "bn_add_relu" if name == "sync_batch_norm" else name
    return importlib.import_module(f"fusedbn.reference.{module}").Model(*TASKS[name][0])


def shapes_of(name):
    if name in WRITTEN:
        return [x.shape for x in problem_of(name).get_inputs()]
    return TASKS[name][1] if name in TASKS else [IMAGE]


def assert_same_steps(model, reference, shapes, device, run=None, layout=torch.contiguous_format):
    """A training step and an eval step, in the model's type: outputs, gradients and buffers.

    The reference runs on the CPU. On a GPU, PyTorch's Hardswish has a float32 1/6 in float64 too.
    """
    reference.load_state_dict(model.state_dict())
    model.to(device), reference.double()
    for training in (True, False):
        drawn, found = [torch.randn(shape, device=device).to(memory_format=layout) for shape in shapes], []
        for module, call, dtype, place in (
            (model, model if run is None else run, next(model.parameters(), torch.ones(1)).dtype, device),
            (reference, reference, torch.float64, "cpu"),
        ):
            module.train(training)
            inputs = [x.to(place, dtype).detach().requires_grad_(len(shapes) < 5) for x in drawn]
            outputs = call(*inputs)
            if isinstance(outputs, torch.Tensor):
                dy = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(1)).to(outputs)
                outputs = [outputs, *torch.autograd.grad(outputs, [*inputs, *module.parameters()], dy)]
            found.append([value.to(device) for value in (*outputs, *(b.to(dtype) for b in module.buffers()))])
        for actual, exact in zip(*found, strict=True):
            assert_near(actual, exact, roundings=64, scale=1.0)


@pytest.mark.parametrize("name", first.TASKS)
def test_copied_model_is_correct(name, device):
    case = case_of(name, (33, 70, 41) if name == "gemm_scale_bn" else (4, 8, 5, 7), device=device)
    assert check(case, 0, lambda: copied_model(name)(*case.task.init_inputs(case))).failures == []


@pytest.mark.parametrize("name", TASKS)
def test_copied_model_of_the_second_release_is_correct(name, device):
    model = importlib.import_module(f"tests.released.second.models.{name}").ModelNew(*TASKS[name][0])
    assert_same_steps(randomise(model), reference_model(name), shapes_of(name), device)


@pytest.mark.parametrize("name", WRITTEN)
def test_written_model_is_correct(name, device):
    """Channels-last, in which the kernels of its pools and gates serve.

    In float64, since some gradients of a norm before a norm nearly cancel, and in float32 are mostly
    rounding, in PyTorch's layers too. The pickles of these models train in float32.
    """
    layout = torch.channels_last if len(shapes_of(name)[0]) == 4 else torch.contiguous_format
    assert_same_steps(
        randomise(written_model(name)).double(), reference_model(name), shapes_of(name), device, None, layout
    )


def test_the_written_models_use_all_that_their_release_offered():
    text = "".join(path.read_text() for path in HERE.glob("second/written/*.py"))
    functions = {"Assumptions", "batch_norm", "gated", "plane_mean", "require"}
    keywords = {"product", "before", "after", "residual", "activation", "first_activation"}
    keywords |= {"max_pool", "average_pool", "centers", "defer_for", "twice"}
    assert set(re.findall(r"fused\.(\w+)\(", text)) == functions
    assert set(re.findall(r"(\w+)=", text)) >= keywords
    assert set(re.findall(r'defer_for="(\w+)"', text)) == {"residual", "gate", "mean"}


def test_a_pickled_written_model_still_notices_another_layer():
    model = torch.load(HERE / "second/pickles.pt", weights_only=False)["residual"]["model"]
    model.blocks[0].act = torch.nn.Tanh()
    with pytest.raises(RuntimeError, match="written for other layers"):
        model(*problem_of("residual").get_inputs())


def test_copied_gemm_model_compiles_whole(device):
    arguments, shapes = TASKS["gemm_scale_bn"]
    model, backend = copied_model("gemm_scale_bn")(*arguments), CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    assert_same_steps(model, reference_model("gemm_scale_bn"), shapes, device, compiled)
    assert backend.frame_count == 2


def test_old_modules_are_attributes_of_their_packages():
    import fusedbn.extensions.linear

    assert fusedbn.extensions.linear.linear is fusedbn.functional.linear


@pytest.mark.parametrize(
    ("file", "name"),
    [("pickles.pt", name) for name in ("converted", "synchronised", *first.TASKS)]
    + [("second/pickles.pt", name) for name in ("converted", "synchronised", *TASKS, *WRITTEN)],
)
def test_pickled_model_opens_whole_and_trains(file, name, device):
    stored = torch.load(HERE / file, weights_only=False)[name]
    torch.testing.assert_close(dict(stored["model"].state_dict()), stored["state"], rtol=0, atol=0)
    assert_same_steps(stored["model"], reference_model(name), shapes_of(name), device)


def test_pickled_sync_layer_is_still_one():
    stored = torch.load(HERE / "pickles.pt", weights_only=False)
    assert isinstance(stored["synchronised"]["model"][2].bn, fusedbn.SyncBatchNorm)


def test_result_file_opens_whole(capsys):
    stored = json.loads((HERE / "results.json").read_text())
    assert results.load(HERE / "results.json") == stored
    assert main(["--from-json", str(HERE / "results.json")]) == 0
    printed = capsys.readouterr().out
    assert all(result["name"] in printed for result in stored["results"])
