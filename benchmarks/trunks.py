"""Modules as researchers write them, from the scaled state to features."""

import torch
from torch import nn


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, z):
        return z + self.inner(z)


class Sine(nn.Module):
    def forward(self, z):
        return z.sin()


class Fourier(nn.Module):
    """Random Fourier features, which are fixed."""

    def __init__(self, size=2, count=60, scale=0.7):
        super().__init__()
        self.register_buffer("frequencies", scale * torch.randn(size, count, dtype=torch.float64))
        self.register_buffer("phases", 2 * torch.pi * torch.rand(count, dtype=torch.float64))

    def forward(self, z):
        return torch.cos(z @ self.frequencies + self.phases)


def layers(after):
    return nn.Sequential(nn.Linear(2, 64), *after(), nn.Linear(64, 64), *after())


TRUNKS = {
    "BatchNorm": lambda: layers(lambda: [nn.BatchNorm1d(64), nn.SiLU()]),
    "Dropout": lambda: layers(lambda: [nn.SiLU(), nn.Dropout(0.1)]),
    "Residual": lambda: nn.Sequential(nn.Linear(2, 48), Residual(48), Residual(48), nn.LayerNorm(48)),
    "Sines": lambda: layers(lambda: [Sine()]),
}
