"""A task whose final loss says how well the optimizer did, since it hardly depends on the path that was taken."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

FEATURES, CLASSES = 12, 4


def labelled(split=0, rows=4096):
    """A fixed linear teacher draws each label by chance, so no model's loss is near zero."""
    teacher = 0.6 * torch.randn(FEATURES, CLASSES, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(1 + split)
    x = torch.randn(rows, FEATURES, generator=generator)
    return TensorDataset(x, torch.multinomial((x @ teacher).softmax(1), 1, generator=generator)[:, 0])


class Student(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(FEATURES, 24), nn.Tanh(), nn.Linear(24, CLASSES))

    def forward(self, x, y):
        return F.cross_entropy(self.layers(x), y)
