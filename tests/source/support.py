"""Writes a ModelNew for a problem that is given as text, and compares it with float64 PyTorch."""

import textwrap
from unittest import mock

import torch

from fusedbn._bench.suites.problems import Problem

PROBLEM = """\
import torch
import torch.nn as nn
import torch.nn.functional as F
{helpers}

class Model(nn.Module):
    def __init__(self, channels, option=None):
        super(Model, self).__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)
        self.bn = nn.BatchNorm2d(channels)
{constructor}

    def forward(self, x):
{forward}

batch_size = 3

def get_inputs():
    return [torch.rand(batch_size, 4, 6, 6)]

def get_init_inputs():
    return [4]
"""


def problem_file(folder, forward, constructor="", helpers="", name="problem.py"):
    parts = [textwrap.indent(textwrap.dedent(part).strip("\n"), " " * 8) for part in (constructor, forward)]
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(PROBLEM.format(constructor=parts[0], forward=parts[1], helpers=textwrap.dedent(helpers)))
    return path


class Written:
    def __init__(self, *arguments, channels_last=False, cuda_graph=False, fewest_to_move=0, **keywords):
        path = problem_file(*arguments, **keywords)
        if channels_last:
            path.write_text(path.read_text().replace("6, 6)", "6, 6).to(memory_format=torch.channels_last)"))
        problem = Problem(path, cuda_graph=cuda_graph)
        with mock.patch("fusedbn._modelnew.program.FEWEST_ELEMENTS_TO_MOVE", fewest_to_move):
            self.text, context = problem.written(), {}
        exec(self.text, context)
        self.classes = problem.load().Model, context["ModelNew"]
        self.forward = self.text[self.text.index("self.assumptions.check") :]

    def pair(self, *arguments, device="cpu"):
        """The reference in float64 and ours, from one seed, and then with random parameters."""
        models = []
        for kind in self.classes:
            torch.manual_seed(0)
            models.append(kind(*(arguments or [4])))
        reference, ours = models
        torch.testing.assert_close(ours.state_dict(), reference.state_dict(), rtol=0, atol=0)
        for parameter in reference.parameters():
            parameter.data.normal_(0, 0.5)
        ours.load_state_dict(reference.state_dict())
        return reference.double().to(device), ours.to(device)


def treat_calls_as_small(monkeypatch, are_small=True):
    monkeypatch.setattr(
        "fusedbn._plain_call.SMALL_BYTES", dict.fromkeys((False, True), 2**20 if are_small else -1)
    )


def assert_same_step(reference, ours, shape=(3, 4, 6, 6), channels_last=False):
    """Outputs, every gradient and every buffer."""
    x, found = torch.randn(shape), []
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    for model in (reference, ours):
        torch.manual_seed(1)
        leaves = [x.to(next(model.parameters())).requires_grad_(), *model.parameters()]
        output = model(leaves[0])
        grad = torch.randn(output.shape).to(output)
        grads = torch.autograd.grad(output, leaves, grad, allow_unused=True, materialize_grads=True)
        found.append([tensor.double() for tensor in (output, *grads, *model.buffers())])
    torch.testing.assert_close(found[1], found[0], rtol=2e-4, atol=2e-4)


def assert_same_in_both_modes(reference, ours, *arguments, **keywords):
    for training in (True, False):
        assert_same_step(reference.train(training), ours.train(training), *arguments, **keywords)
