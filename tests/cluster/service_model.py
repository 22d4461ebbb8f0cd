"""A model with every kind of state that a checkpoint must hold: weights, BatchNorm's buffers and dropout's seeds."""

import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(2, width, bias=False),
            nn.BatchNorm1d(width),
            nn.Tanh(),
            nn.Dropout(dropout),
            nn.Linear(width, width),
            nn.Tanh(),
            nn.Linear(width, 2),
        )

    def forward(self, x, y):
        return F.cross_entropy(self.layers(x), y)


def build(width=8, dropout=0.1):
    return Net(width, dropout)


def points(rows):
    x = torch.randn(rows, 2)
    return torch.utils.data.TensorDataset(x, (x.prod(1) > 0).long())
