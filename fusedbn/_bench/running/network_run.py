"""Runs one network: each form is compiled once, checked, and then timed."""

import contextlib
import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import fusedbn
from fusedbn._bench.checking import training_step
from fusedbn._bench.checking.compare import Comparison
from fusedbn._bench.checking.diagnose import explain
from fusedbn._bench.checking.stepping import assign, widened
from fusedbn._bench.reporting import results
from fusedbn._bench.reporting.results import Result
from fusedbn._bench.running import mirror, ranks
from fusedbn._bench.running.memory import release_memory
from fusedbn._bench.running.runner import Options
from fusedbn._bench.suites.networks import NETWORKS, Network
from fusedbn._bench.timing.contenders import PEERS, TRAINING_STEP
from fusedbn._bench.timing.steps import GRAPH_MODES, Form, time_steps
from fusedbn._torch import dynamo_settings

_STAGES = {"ours": "", "backend_alone": "backend without Inductor, ", "backend": "backend, "}
_SMALL_SHAPE = (4, 3, 64, 64)


def run_network(network: Network, options: Options, checked: Result | None = None) -> Result:
    """`checked` is what `check_in_float64` gave, if that has run already."""
    result = checked or check_in_float64(network, options)
    if result["status"] == results.CORRECT:
        try:
            with _conditions(network):
                _check_and_time(network, options, result)
        except Exception as error:
            results.record_error(result, error)
    return result


def compile_form(network: Network, options: Options, name: str) -> None:
    """Fills Inductor's cache."""
    with _conditions(network):
        Form(name, network, network.stock(options.seed), options.compile_mode).step(network.inputs())


@contextlib.contextmanager
def _conditions(network: Network) -> Iterator[None]:
    torch.compiler.reset()
    torch.backends.cudnn.benchmark = True
    is_simulated = network.recipe.synchronised and not ranks.under_torchrun()
    # After a graph break, the forms share frames. One that reached the limit would leave the next uncompiled.
    limits = dynamo_settings(recompile_limit=256, accumulated_recompile_limit=1024)
    with limits, mirror.joined() if is_simulated else contextlib.nullcontext():
        yield


def check_in_float64(network: Network, options: Options) -> Result:
    """Shows faults that 16 bits would hide, and graph breaks. A listed network also takes a small image."""
    result: Result = results.new_result(network.describe()) | {"checks": []}
    if network.name not in NETWORKS or network.recipe.synchronised:
        return result
    try:
        torch.compiler.reset()
        stock, wide = network.stock(options.seed), network.in_type(torch.float64)
        state, inputs = training_step.random_state(stock, 0.5), network.inputs(_SMALL_SHAPE)
        grads: list[Tensor] = []

        def observe(name: str) -> dict[str, Tensor]:
            form = Form(name, wide, copy.deepcopy(stock).double())
            found = training_step.observe(form, state, widened(inputs), grads)
            kinds = {
                "outputs": training_step.OUTPUT,
                "gradients": training_step.GRADIENT,
                "buffers": "buffers",
            }
            return {
                name: torch.cat([found[key].flatten() for key in found if key.startswith(kind)])
                for name, kind in kinds.items()
            }

        exact, comparisons = observe("eager"), []
        for name in ("ours", "backend_alone"):
            for quantity, value in observe(name).items():
                comparisons.append(Comparison(_STAGES[name] + "float64", quantity))
                comparisons[-1].add(value, exact[quantity], exact[quantity])
        _record(result, comparisons, explain(comparisons))
        result["fullgraph"] = False
        _compile_converted_whole(network, stock, inputs)
        result["fullgraph"] = True
    except Exception as error:
        results.record_error(result, error)
    return result


def _compile_converted_whole(network: Network, stock: nn.Module, inputs: list[Tensor]) -> None:
    torch.compiler.reset()
    with network.autocast():
        torch.compile(fusedbn.convert(stock), backend="aot_eager", fullgraph=True)(*inputs)


def _record(result: Result, comparisons: list[Comparison], failures: list[str]) -> None:
    result["checks"][:0] = [comparison.record() for comparison in comparisons]
    result["failures"] += failures
    result["status"] = results.WRONG if result["failures"] else results.CORRECT


def _check_and_time(network: Network, options: Options, result: Result) -> None:
    device, synchronised = network.device, network.recipe.synchronised
    stock, inputs = network.stock(options.seed), network.inputs()
    has_peers = device.type == "cuda" or not synchronised  # PyTorch's SyncBatchNorm needs a GPU.
    ours = ["ours", "backend_alone", *["backend"] * ("compile" in options.peers)]
    names = [*(peer for peer in PEERS if peer in options.peers and has_peers), *ours]
    forms = {name: Form(name, network, copy.deepcopy(stock), options.compile_mode) for name in names}
    reference = forms.get("eager") or Form("eager", network, copy.deepcopy(stock))
    draws = {
        stage: training_step.draw_steps(network, stock, reference, options.seed, shift)
        for stage, shift in training_step.SHIFTS.items()
    }
    release_memory(device)

    first_steps, worst, failures, limits = {}, [], [], []
    for name, form in forms.items():
        first_steps[name] = form.warm_up(inputs)
        for stage in draws if name in ours else ():
            comparisons = training_step.compare(form, draws[stage], _STAGES[name] + stage)
            limits.append(training_step.usual_gradient_limit(comparisons))
            worst += training_step.worst_of_each_kind(comparisons)
            failures += explain(comparisons)
        assign(form.model, stock.state_dict())
    _record(result, worst, ranks.all_failures(failures) if ranks.under_torchrun() else failures)
    result["gradient_limit"] = min(limits)
    result["notes"].append(f"The median layer's gradient had to be right to within {min(limits):.0%}.")
    if synchronised and not ranks.under_torchrun():
        result["notes"].append(f"One rank of {mirror.RANKS} ran. Its collectives only copy: none is timed.")
    if result["failures"] or not options.peers:
        return
    if ranks.under_torchrun() and device.type == "cuda" and (untimed := ranks.why_untimed(device)):
        result["notes"].append(untimed)
        return

    del draws, stock, reference
    timing = result["timing"][TRAINING_STEP] = time_steps(forms, inputs, device)
    for name, seconds in first_steps.items():
        timing["contenders"][name]["first_step_seconds"] = seconds
    result["compile_mode"] = mode = options.compile_mode
    if ranks.under_torchrun():
        result["notes"].append(
            f"A step of {ranks.world_size()} ranks under DDP, each with a batch of that size."
        )
    if mode != "default":
        graphs = " Without Inductor, the backend replays CUDA graphs too." * (mode in GRAPH_MODES)
        result["notes"].append(f"torch.compile and the backend run in the mode {mode}.{graphs}")
