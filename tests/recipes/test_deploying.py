import pytest
import torch
from torch import nn

import fusedbn
from tests.convert import blocks
from tests.convert.helpers import example, needs_torchscript, pair
from tests.recipes.support import follow, run_without_fusedbn

LOAD = """
import torch
from tests.convert.blocks import Residual

x, expected = torch.load("expected.pt")
rebuilt = torch.nn.Sequential(Residual(project=True)).double().eval()
rebuilt.load_state_dict(torch.load("weights.pt"))
models = torch.export.load("model.pt2").module(), torch.load("model.pt", weights_only=False)
for model in (rebuilt, *models):
    torch.testing.assert_close(model(x), expected)
"""


def test_recipe():
    stock, converted = pair(nn.Sequential(blocks.Residual(project=True)))
    x = example()
    torch.save((x, stock.eval()(x)), "expected.pt")
    follow("Deploying without fusedbn", model=converted, example=x)
    run_without_fusedbn(LOAD)


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_reverted_model_can_be_scripted():
    stock, converted = pair(nn.Sequential(blocks.Residual(project=True)).eval())
    x = example()
    torch.testing.assert_close(torch.jit.script(fusedbn.revert(converted))(x), stock(x))
