"""Models that use as many kinds of operator and argument as they can."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset


def pictures():
    return TensorDataset(torch.randint(256, (9, 3, 8, 8), dtype=torch.uint8), torch.randint(4, (9,)))


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, padding="same", padding_mode="reflect").to(memory_format=torch.channels_last)
        self.norm = nn.GroupNorm(2, 4)
        self.depthwise = nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=4)
        self.up = nn.ConvTranspose2d(4, 4, 2, stride=2)
        self.slope = nn.PReLU()
        self.filter = nn.Parameter(torch.randn(4, 8, 5, 2) / 4)
        # Frozen and given only the data, since bfloat16 would magnify any rounding error.
        self.low_precision = nn.Linear(8, 4).requires_grad_(False)
        self.head = nn.Linear(32, 4)
        self.register_buffer("class_weights", torch.tensor([1.0, 2.0, 0.5, 1.0]))

    def forward(self, image, label):
        rows = image.shape[0]
        x = image.to(torch.float32) / 255 - 0.5
        if self.training:
            x = torch.where(torch.rand(rows, 1, 1, 1, device=x.device) < 0.5, x.flip(3), x) + torch.randn_like(x) / 20
        x = F.gelu(self.norm(self.stem(x)), approximate="tanh")
        with torch.no_grad():
            scale = x.std(dim=(2, 3), keepdim=True)
        x = self.depthwise(x / scale).contiguous(memory_format=torch.channels_last)
        pooled = F.max_pool2d(x, 3, 2, ceil_mode=True) + F.avg_pool2d(x, 2, count_include_pad=False)
        x = self.slope(self.up(pooled)) + F.interpolate(pooled, scale_factor=2, mode="bilinear")
        x = x + F.interpolate(pooled, size=x.shape[2:], mode="nearest") + F.pixel_shuffle(pooled, 2)
        spectrum = torch.fft.rfft2(x, norm="ortho") * torch.view_as_complex(self.filter) * (1 + 0.5j)
        x = x + torch.fft.irfft2(spectrum, s=(8, 8), norm="ortho")
        line = torch.linspace(-0.9, 0.9, 3, dtype=x.dtype, device=x.device)
        grid = torch.stack(torch.meshgrid(line, line, indexing="ij"), -1).expand(rows, -1, -1, -1)
        sampled = F.grid_sample(x, grid, align_corners=False).amax((2, 3))
        with torch.autocast("cpu", dtype=torch.bfloat16):
            rough = self.low_precision(image[:, 0, 0] / 64)
        padded = F.pad(x, (1, 0, 0, 1), value=0.5).roll(1, 2)[..., ::2, 1:]
        left, right = F.adaptive_avg_pool2d(padded, 2).reshape(rows * 2, -1).view(rows, -1).chunk(2, dim=1)
        parts = [left, right.clamp(min=-1), sampled, rough.float(), spectrum.abs().mean((2, 3)), x.var((2, 3))]
        return F.cross_entropy(self.head(torch.cat(parts, 1)), label, self.class_weights)


def sequences():
    lengths = torch.randint(2, 7, (9,))
    return [
        {"tokens": torch.randint(1, 13, (6,)), "mask": torch.arange(6) < n, "score": float(n) / 6, "length": int(n)}
        for n in lengths
    ]


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(13, 8, padding_idx=0)
        self.lstm = nn.LSTM(8, 4, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(8, 8, num_layers=2, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, activation="gelu", batch_first=True)
        self.qkv = nn.Linear(8, 24)
        self.norm = nn.RMSNorm(8)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.head = nn.Linear(40, 1)

    def forward(self, tokens, mask, score, length):
        rows, width = tokens.shape
        angles = torch.arange(width, device=tokens.device)[:, None] * torch.exp(-torch.arange(0, 8, 2) / 4)[None]
        x = self.embedding(tokens * mask) * math.sqrt(8) + torch.cat([angles.sin(), angles.cos()], -1)
        x, (_, cell) = self.lstm(x)
        x, hidden = self.gru(x, x.new_zeros(2, rows, 8))
        x = self.encoder(x, src_key_padding_mask=~mask)
        q, k, v = (t.unflatten(-1, (2, 4)).transpose(1, 2) for t in self.qkv(x).split(8, dim=-1))
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        causal = torch.ones(width, width, dtype=torch.bool, device=x.device).tril()
        weights = torch.einsum("bid,bjd->bij", x, x).div(8).masked_fill(~causal, float("-inf")).softmax(-1)
        x = self.norm(weights @ x).clone()
        x[:, 0, :2] = 0.25
        x[~mask] = 0.0
        last = x[torch.arange(rows), length - 1]
        for parity, expert in enumerate(self.experts):
            (chosen,) = torch.where(length % 2 == parity)
            last = last.index_add(0, chosen, expert(last[chosen]))
        best = x.topk(2, dim=1).values.sum(1) + x[:, torch.tensor([0, 2])].cumsum(1)[:, -1]
        middle = x.gather(1, torch.div(length, 2, rounding_mode="floor")[:, None, None].expand(-1, 1, 8)).squeeze(1)
        features = torch.cat([last, best, middle, hidden[-1], cell.permute(1, 0, 2).reshape(rows, -1)], 1)
        errors = (self.head(features)[:, 0].double() - score) ** 2
        selected = x[mask].square().sum() / rows**0.5 / torch.tensor(rows).sqrt()
        return errors.sum().float() / rows + selected / 100
