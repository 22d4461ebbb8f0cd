"""Small models that each show one thing about training, and their data."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

PADDING = -100


def points(rows=100):
    x = torch.randn(rows, 6)
    return TensorDataset(x, (x[:, :3] * x[:, 3:]).argmax(1))


class Smooth(nn.Module):
    """Has no kinks, so that rounding errors stay small. Its middle layer is more than one tile."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 70), nn.Tanh(), nn.Linear(70, 70), nn.Tanh(), nn.Linear(70, 3))

    def forward(self, x, y):
        scores = self.layers(x)
        return {"loss": F.cross_entropy(scores, y), "confidence": scores.softmax(1).amax(1).mean()}


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 70, bias=False), nn.BatchNorm1d(70), nn.Tanh(), nn.Dropout(0.25))
        self.head = nn.Sequential(nn.Linear(70, 130), nn.Tanh(), nn.Linear(130, 3))

    def forward(self, x, y):
        return F.cross_entropy(self.head(self.body(x)), y)


class Centred(nn.Module):
    """Reads buffers that the step before has rewritten."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(6, 16), nn.Linear(16, 3)
        self.register_buffer("centre", torch.zeros(16))
        self.register_buffer("started", torch.tensor(False))

    def forward(self, x, y):
        features = self.body(x).tanh()
        loss = F.cross_entropy(self.head(features - self.centre), y)
        if self.training:
            self.centre = self.centre.lerp(features.detach().mean(0), torch.where(self.started, 0.5, 1.0))
            self.started.fill_(True)
        return loss


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        # A bias on the right has a gradient of zero, whose rounding errors Adam would magnify.
        self.left, self.right = nn.Linear(3, 8), nn.Linear(3, 8, bias=False)

    def forward(self, x, y):
        return F.cross_entropy(self.left(x[:, :3]) @ self.right(x[:, 3:]).T, torch.arange(len(x)))


class Clock(nn.Module):
    """SGD with a rate of 1 keeps `time` at the step. The loss is NaN where it lags by three steps."""

    def __init__(self):
        super().__init__()
        self.time = nn.Parameter(torch.zeros(1))

    def forward(self, x, y, step):
        return (x[:, 0] - self.time).mean() * torch.where(step - self.time.sum() > 2.5, torch.nan, 1.0)


def sentences(rows=48):
    """Of unequal lengths. In every twelve, the middle four are all padding."""
    tokens = torch.randint(11, (rows, 7))
    lengths = torch.randint(1, 8, (rows,)) * (torch.arange(rows) % 12 // 4 != 1)
    targets = ((3 * tokens + 1) % 11).masked_fill(torch.arange(7) >= lengths[:, None], PADDING)
    return [{"tokens": t, "targets": u} for t, u in zip(tokens, targets, strict=True)]


class Language(nn.Module):
    """Has a tied, a frozen and an unused parameter."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 12)
        self.frozen = nn.Linear(12, 12).requires_grad_(False)
        self.mix, self.unused, self.output = nn.Linear(12, 12), nn.Linear(12, 12), nn.Linear(12, 11)
        self.output.weight = self.embedding.weight

    def forward(self, targets, tokens):
        scores = self.output(self.mix(self.frozen(self.embedding(tokens))).tanh())
        return F.cross_entropy(scores.flatten(0, 1), targets.flatten(), ignore_index=PADDING)


def numbers():
    return torch.utils.data.TensorDataset(torch.arange(23))


class Ledger(nn.Module):
    """After SGD with a rate of 1, `shares[step, row]` is that row's share of that step's batch."""

    def __init__(self):
        super().__init__()
        self.shares = nn.Parameter(torch.zeros(9, 23))

    def forward(self, row, step, total_steps):
        loss = -self.shares.flatten()[step * 23 + row].mean()
        return {"loss": loss, "given_step": step.float(), "given_total": total_steps.float()}
