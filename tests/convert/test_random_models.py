"""Random modules give what they gave before their conversion: outputs, gradients and buffers."""

import pytest
import torch

import fusedbn
from tests.convert.helpers import example, patterns
from tests.convert.random_models import check_transform


def test_random_models(tmp_path, device):
    seeds, seen = range(150), set()

    def convert(model):
        if len(seen) < 8:
            seen.update(patterns(fusedbn.convert(model), example().to(device), example().to(device)))
        return fusedbn.convert(model)

    assert check_transform(convert, seeds, tmp_path, device) > len(seeds)
    assert {"", "relu", "add", "add + relu"} <= seen


def wrong_output(model):
    model.bn.eps = 1e-3
    return model


def wrong_gradient(model):
    model.bn.weight.register_hook(torch.neg)
    return model


def wrong_buffer(model):
    model.bn.register_forward_hook(lambda layer, *_: layer.num_batches_tracked.add_(2) is None or None)
    return model


@pytest.mark.parametrize("transform", [wrong_output, wrong_gradient, wrong_buffer])
def test_a_wrong_transform_is_caught(transform, tmp_path):
    with pytest.raises(AssertionError, match="class Model"):
        check_transform(transform, range(10), tmp_path)
