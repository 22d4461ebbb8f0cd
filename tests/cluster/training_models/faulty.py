"""Mistakes that a user might make."""

import torch


def divide(width):
    return width // 0


def raises():
    return divide(8)


class Augmented:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.randn(6), index % 3
