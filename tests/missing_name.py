"""Uses fusedbn in a new process, whose PyTorch seems to lack one private name."""

import contextlib
import copy
import pkgutil
import sys
import warnings
from unittest import mock

import torch
import torch._dynamo  # while it can still find every name
from torch import nn
from torch.nn import functional as F


def hide(name):
    """From fusedbn's look-ups, for good. PyTorch itself still needs it."""
    resolve, (dotted, _, attribute) = pkgutil.resolve_name, name.partition("().")

    def instance_without_it():
        instance = resolve(dotted)()
        del vars(instance)[attribute]
        return instance

    def resolve_others(wanted):
        if attribute and wanted == dotted:
            return instance_without_it
        if wanted == name:
            raise AttributeError(name)
        return resolve(wanted)

    pkgutil.resolve_name = resolve_others


@contextlib.contextmanager
def removed(name):
    """Really, where that can be done."""
    path, _, attribute = name.rpartition(".")
    holder = sys.modules.get(path)
    # PyTorch's own register_vmap imports this module's name while fusedbn is imported.
    is_plain = holder is not None and attribute in vars(holder) and not path.endswith("pyfunctorch")
    with mock.patch.dict(vars(holder)) if is_plain else contextlib.nullcontext():
        if is_plain:
            del vars(holder)[attribute]
        yield


def check_layers(device):
    import fusedbn
    from tests.oracle import Unfused, assert_same_training, channels_last, randomized

    x, residual = (channels_last(torch.randn(6, 8, 12, 12, device=device)) for _ in range(2))
    for kind in (fusedbn.BatchNorm2d, fusedbn.BatchRenorm2d, fusedbn.SyncBatchNorm):
        for training in (True, False):
            layer = randomized(kind(8)).to(device).train(training)
            stock = Unfused(layer)
            calls = [lambda *inputs, norm=norm: norm(*inputs, "silu") for norm in (layer, stock)]
            assert_same_training(calls[0], layer, calls[1], stock, x, residual)

    found = []
    for function in (fusedbn.functional.batch_norm, F.batch_norm):
        wide = x.double().contiguous()

        def norm(x, function=function):
            return function(x, None, None, training=True).sin()

        with torch.autograd.forward_ad.dual_level():
            dual = norm(torch.autograd.forward_ad.make_dual(wide, wide.cos()))
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        slope = torch.func.grad(lambda x: norm(x).sum())(wide)
        found.append([tangent, slope, torch.vmap(norm)(wide.view(2, 3, 8, 12, 12))])
    torch.testing.assert_close(*found)


def check_model(transform, device):
    from tests.convert.helpers import step

    stock = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)).to(
        device, torch.float64
    )
    model, x = transform(copy.deepcopy(stock)), torch.randn(3, 8, 6, 6, device=device, dtype=torch.float64)
    for _ in range(2):
        torch.testing.assert_close([*step(model, x).values()], [*step(stock, x).values()])


def check_compiled(device):
    import fusedbn
    from fusedbn._fusions import inductor

    def compile_fx(module, inputs, **_):  # All but Inductor's code generation, which is slow on a CPU.
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    inductor.FEWEST_ELEMENTS = 0
    with mock.patch("torch._inductor.compile_fx.compile_fx", compile_fx):
        check_model(lambda model: torch.compile(model, backend="fusedbn"), device)
    check_model(lambda model: torch.compile(fusedbn.convert(model), backend="aot_eager"), device)


def use_without(name, compiles, on_kernels):
    """Gives the texts of fusedbn's warnings, and how many kernels were launched."""
    assert "fusedbn" not in sys.modules
    with removed(name), warnings.catch_warnings():
        warnings.filterwarnings("error", "fusedbn")
        hide(name)
        import fusedbn
    from tests import backends

    if on_kernels:
        backends.load_kernels()
    place = backends.on_kernels() if on_kernels else contextlib.nullcontext("cpu")
    with warnings.catch_warnings(record=True) as caught, place as device:
        warnings.simplefilter("always")
        check_layers(device)
        check_model(fusedbn.convert, device)
        if compiles:
            check_compiled(device)
    texts = [str(warning.message) for warning in caught]
    return [text for text in texts if text.startswith("fusedbn")], on_kernels and backends.launches()
