"""PyTorch's functions in place of its layers, a transposed convolution, and an activation before a norm."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3)
        self.up = nn.ConvTranspose2d(channels, channels, 3, 2, 1, output_padding=1, groups=2)
        self.bn, self.middle, self.last = (nn.BatchNorm2d(channels) for _ in range(3))

    def forward(self, x):
        bn = self.bn
        x = F.conv2d(x, self.conv.weight, self.conv.bias, 2, 1)
        x = F.batch_norm(x, bn.running_mean, bn.running_var, bn.weight, bn.bias, bn.training, 0.3).tanh()
        x = self.last(self.middle(F.mish(self.up(x))))
        return x - x.mean((2, 3), True)


def get_inputs():
    return [torch.rand(3, 8, 5, 7).to(memory_format=torch.channels_last)]


def get_init_inputs():
    return [8]
