"""Two tasks whose batch is one large row, so that no second worker can take a part of it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import real_data
from quality_tasks import ByteGpt, Columns, Task, text

CONTEXT = 256
CROP = 96
NOISE = 0.1


class Denoiser(nn.Module):
    """Predicts a picture's noise. The loss is 1 for a picture that is left as it is."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        body = [layer for _ in range(3) for layer in (nn.Conv2d(width, width, 3, padding=1), nn.ReLU())]
        self.net = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.ReLU(), *body, nn.Conv2d(width, 3, 3, padding=1))

    def forward(self, picture: Tensor, noise: Tensor) -> Tensor:
        noisy = picture / 255 - 0.5 + NOISE * noise
        return F.mse_loss(self.net(noisy.permute(0, 3, 1, 2)).permute(0, 2, 3, 1), NOISE * noise) / NOISE**2


def long_gpt() -> nn.Module:
    return ByteGpt(width=128, layers=4, context=CONTEXT)


def crops() -> tuple[Columns, Columns]:
    """Overlapping squares of the photograph. Validation is on its right edge, which training does not see."""
    generator = torch.Generator().manual_seed(0)

    def columns(part: Tensor, stride: int) -> Columns:
        pictures = part.unfold(0, CROP, stride).unfold(1, CROP, stride).flatten(0, 1).permute(0, 2, 3, 1)
        return {"picture": pictures, "noise": torch.randn(pictures.shape, generator=generator)}

    photo = real_data.photo()
    return columns(photo[:, :-CROP], 32), columns(photo[:, -CROP:], 16)


ADAMW = {"type": "adamw", "lr": 1e-3, "clip_norm": 1.0}
BATCH_OF_ONE = {
    "sequence": Task(long_gpt, lambda: text(CONTEXT), 1, ADAMW),
    "picture": Task(Denoiser, crops, 1, ADAMW),
}
