"""The samples that PyTorch tests its own BatchNorm with."""

import pytest
import torch
from torch import nn

import fusedbn
from tests.oracle import assert_near


@pytest.fixture(scope="module")
def databases():
    pytest.importorskip("expecttest")
    frozen = torch.backends.flags_frozen()
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    # Importing them forbids setting flags such as TF32, which other tests do.
    torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = not frozen
    return op_db, module_db


def assert_same(ours, stock, leaves):
    """Both calls give the same output and gradients, or raise the same kind of error."""
    try:
        expected = stock()
    except (ValueError, RuntimeError) as error:
        with pytest.raises(type(error)):
            ours()
        return
    actual, dy = ours(), torch.randn_like(expected)
    assert_near(actual, expected, roundings=100, scale=1)
    if expected.numel():
        for got, wanted in zip(
            *(torch.autograd.grad(y, of, dy) for y, of in zip((actual, expected), leaves, strict=True)),
            strict=True,
        ):
            assert_near(got, wanted, roundings=1000, scale=1)


def test_op_info(device, databases):
    info = next(op for op in databases[0] if op.name == "nn.functional.batch_norm")
    samples = list(info.sample_inputs(device, torch.float64, requires_grad=True))
    assert len(samples) > 5
    for sample in samples:
        buffers = [[None if t is None else t.clone() for t in sample.args[:2]] for _ in range(2)]
        tensors = (sample.input, *sample.args, *sample.kwargs.values())
        leaves = [t for t in tensors if isinstance(t, torch.Tensor) and t.requires_grad]
        calls = [
            lambda f=module.batch_norm, b=own, s=sample: f(s.input, *b, *s.args[2:], **s.kwargs)
            for module, own in zip((fusedbn.functional, nn.functional), buffers, strict=True)
        ]
        assert_same(*calls, [leaves, leaves])
        torch.testing.assert_close(*buffers)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d"])
def test_module_info(device, databases, name, training):
    info = next(module for module in databases[1] if module.module_cls is getattr(nn, name))
    samples = info.module_inputs_func(
        info, device=device, dtype=torch.float64, requires_grad=True, training=training
    )
    assert len(samples) > 5
    for sample in samples:
        built, (x,) = sample.constructor_input, sample.forward_input.args
        layers = [
            getattr(module, name)(*built.args, **built.kwargs).to(x).train(training)
            for module in (fusedbn, nn)
        ]
        assert_same(
            *(lambda layer=layer, x=x: layer(x) for layer in layers),
            [[x, *layer.parameters()] for layer in layers],
        )
        torch.testing.assert_close(*(layer.state_dict() for layer in layers))
