"""Two models for network.py: one that is a single table, and one whose rows are slow."""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

TABLE_WIDTH = 1024
SLOW_WIDTH = 512


class Table(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.zeros(2, TABLE_WIDTH))

    def forward(self, row: Tensor) -> Tensor:
        return (self.table[row] - 1).square().mean()


class Slow(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(SLOW_WIDTH, SLOW_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        hidden = x[:, None, None] * torch.linspace(-1, 1, SLOW_WIDTH).expand(SLOW_WIDTH, -1)
        for _ in range(16):
            hidden = self.layer(hidden).tanh()
        return hidden.square().mean()


def table() -> nn.Module:
    return Table()


def slow() -> nn.Module:
    return Slow()


def numbers() -> TensorDataset:
    return TensorDataset(torch.rand(100_000))
