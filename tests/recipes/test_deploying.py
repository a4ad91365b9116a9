import pytest
import torch
from torch import nn

from tests.convert import blocks
from tests.convert.helpers import example, pair
from tests.recipes.support import follow, run_without_fusedbn

LOAD = """
import torch
from tests.convert.blocks import Residual

x, expected = torch.load("expected.pt")
rebuilt = torch.nn.Sequential(Residual(project=True)).double().eval()
rebuilt.load_state_dict(torch.load("weights.pt"))
models = torch.export.load("model.pt2").module(), torch.load("model.pt", weights_only=False)
for model in (rebuilt, *models, torch.jit.load("scripted.pt")):
    torch.testing.assert_close(model(x), expected)
"""


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_recipe():
    stock, converted = pair(nn.Sequential(blocks.Residual(project=True)))
    x = example()
    torch.save((x, stock.eval()(x)), "expected.pt")
    follow("Deploying without fusedbn", model=converted, example=x)
    run_without_fusedbn(LOAD)
