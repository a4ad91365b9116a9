"""Which sizes the kernels take, and which stay with cuDNN."""

import pytest
import torch

from fusedbn._fusions.depthwise import is_faster, stencil_of
from fusedbn._fusions.product import Geometry
from fusedbn._fusions.stored1x1 import is_faster as stored_is_faster


@pytest.mark.parametrize(
    ("shape", "stride", "trains", "is_taken"),
    [
        ((128, 960, 7, 7), 1, True, True),
        ((4, 512, 4, 4), 1, True, False),
        ((64, 16, 96, 96), 1, True, True),
        ((64, 16, 96, 96), 1, False, False),
        ((64, 768, 8, 8), 1, False, False),
        ((64, 96, 56, 56), 2, False, True),
    ],
)
def test_depthwise(shape, stride, trains, is_taken, monkeypatch):
    monkeypatch.setattr("fusedbn._fusions.depthwise.is_faster", is_faster)
    x, weight = (
        torch.empty(shape, device="meta"),
        torch.empty(shape[1], 1, 3, 3, device="meta", requires_grad=True),
    )
    with torch.set_grad_enabled(trains):
        stencil = stencil_of(x, weight, Geometry(stride, 1, 1, shape[1]), torch.bfloat16)
    assert (stencil is not None) == is_taken


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "spares_more", "is_taken"),
    [
        (128 * 56**2, 144, 24, False, True),
        (128 * 7**2, 960, 160, True, True),
        (128 * 7**2, 960, 160, False, False),
        (128 * 7**2, 960, 320, True, False),
        (4 * 7**2, 960, 160, True, False),
    ],
)
def test_stored_1x1(rows, inputs, outputs, spares_more, is_taken):
    assert stored_is_faster(rows, inputs, outputs, True, spares_more) == is_taken
