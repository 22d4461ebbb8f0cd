"""Six small training tasks on real data, for judging what speculation does to the result.

The rule's constants were chosen on the first four. The last two are held out: their settings come from sequential
training alone, and they mean something only while no rule is tuned on them.

Images and text stay bytes until `forward`, which keeps the files that every job uploads small.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

import real_data
from workloads import CLASSES, Classifier, Gpt

# By the names of `forward`'s parameters.
Columns = dict[str, Tensor]
HELD_BACK_TEXT_BYTES = 396_000


class Pixels(nn.Module):
    """Standardizes Fashion-MNIST's bytes, and gives them a channel, which is last in memory."""

    def __init__(self, channels: int = 1) -> None:
        super().__init__()
        self.channels = channels

    def forward(self, images: Tensor) -> Tensor:
        pixels = (images.float() / 255 - 0.286) / 0.353
        return torch.stack([pixels] * self.channels, 3).permute(0, 3, 1, 2)


class Field(nn.Module):
    """Feature grids and a small decoder: a radiance field's parameters, in two dimensions."""

    def __init__(self) -> None:
        super().__init__()
        self.grids = nn.ParameterList(1e-2 * torch.randn(1, 2, n, n) for n in (8, 16, 32, 64, 128))
        self.decoder = nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 3))

    def forward(self, points: Tensor, colours: Tensor) -> Tensor:
        features = [F.grid_sample(grid, points[None, None], align_corners=True)[0, :, 0].T for grid in self.grids]
        return 100 * F.mse_loss(self.decoder(torch.cat(features, 1)), colours)


class ByteGpt(Gpt):
    """Predicts each byte of a row of `context + 1` from those before it."""

    def __init__(self, width: int, layers: int, context: int) -> None:
        super().__init__(width, layers)
        self.positions = nn.Parameter(torch.zeros(context, width))

    def forward(self, text: Tensor) -> Tensor:
        tokens = text.long()
        return super().forward(tokens[:, :-1], tokens[:, 1:])


def classifier() -> nn.Module:
    return Classifier(nn.Sequential(Pixels(), nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, CLASSES)))


def batch_norm_cnn() -> nn.Module:
    def stage(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    features = [*stage(1, 16, 2), *stage(16, 32, 2), *stage(32, 32, 1)]
    return Classifier(nn.Sequential(Pixels(), *features, nn.Flatten(), nn.Linear(32 * 7 * 7, CLASSES)))


def pretrained_resnet(weights: str) -> nn.Module:
    """The stem and first two stages of ResNet-18, under a new head. All of it trains."""
    from torchvision.models import resnet18  # Slow to import, and only this task needs it.

    net = resnet18()
    net.load_state_dict(load_file(weights))
    features = [net.conv1, net.bn1, net.relu, net.maxpool, net.layer1, net.layer2]
    return Classifier(nn.Sequential(Pixels(3), *features, nn.Flatten(), nn.Linear(128 * 4 * 4, CLASSES)))


def fashion(val_rows: int = 10_000) -> tuple[Columns, Columns]:
    (x, y), (val_x, val_y) = real_data.fashion("train"), real_data.fashion("test")
    return {"x": x, "y": y}, {"x": val_x[:val_rows], "y": val_y[:val_rows]}


def photo() -> tuple[Columns, Columns]:
    """A field is fitted to its picture, so it is judged on the pixels that it trains on."""
    image = real_data.photo()[::2, ::2] / 255
    points = torch.cartesian_prod(*(torch.linspace(-1, 1, n) for n in image.shape[:2]))
    columns = {"points": points, "colours": image.reshape(-1, 3)}
    return columns, columns


def text(context: int) -> tuple[Columns, Columns]:
    """Validation is on every twelfth row of the end of the book."""
    rows = real_data.bible().unfold(0, context + 1, context + 1)
    held_back = HELD_BACK_TEXT_BYTES // (context + 1)
    return {"text": rows[:-held_back]}, {"text": rows[-held_back::12]}


@dataclass(frozen=True)
class Task:
    build: Callable[..., nn.Module]
    # Returns the training and the validation data.
    data: Callable[[], tuple[Columns, Columns]]
    batch_size: int
    optimizer: dict[str, object]
    steps: int = 2000
    # Returns the arguments of `build`, and fetches the files that they name.
    arguments: Callable[[], dict[str, object]] = field(default=dict)
    held_out: bool = False

    def training(self) -> dict[str, object]:
        """The fields of its job but for the model and the data."""
        return {
            "global_batch_size": self.batch_size,
            "micro_batch_size": self.batch_size,
            "steps": self.steps,
            "optimizer": self.optimizer,
            "schedule": {"type": "cosine", "warmup_steps": self.steps // 20, "final_lr_ratio": 0.1},
        }


TASKS = {
    "adam": Task(classifier, fashion, 64, {"type": "adam", "lr": 1e-3}),
    "sgd": Task(classifier, fashion, 64, {"type": "sgd", "lr": 0.03, "momentum": 0.9}),
    "field": Task(Field, photo, 512, {"type": "adam", "lr": 1e-2}),
    "language": Task(
        ByteGpt,
        lambda: text(context=32),
        8,
        {"type": "adam", "lr": 3e-3, "clip_norm": 1.0},
        arguments=lambda: {"width": 48, "layers": 2, "context": 32},
    ),
    "batchnorm": Task(
        batch_norm_cnn,
        fashion,
        32,
        {"type": "sgd", "lr": 0.03, "momentum": 0.9, "nesterov": True, "weight_decay": 5e-4},
        steps=1000,
        held_out=True,
    ),
    "finetune": Task(
        pretrained_resnet,
        lambda: fashion(val_rows=2000),
        8,
        {"type": "adamw", "lr": 1e-3, "weight_decay": 0.01},
        steps=600,
        arguments=lambda: {"weights": real_data.resnet18_weights()},
        held_out=True,
    ),
}
