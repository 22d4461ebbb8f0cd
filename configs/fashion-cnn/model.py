"""A small convolutional network, and the Fashion-MNIST data to train it on.

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research, under the MIT licence:
https://github.com/zalandoresearch/fashion-mnist
"""

import functools
import gzip
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

PIXEL_MEAN = 72.9
PIXEL_STD = 90.0

# Of the unzipped files, since Debian compresses them anew.
SHA256 = {
    "train-labels-idx1-ubyte.gz": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "train-images-idx3-ubyte.gz": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "t10k-labels-idx1-ubyte.gz": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    "t10k-images-idx3-ubyte.gz": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
}
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def stage(inputs: int, outputs: int) -> nn.Module:
    # Pooling first leaves the norm and the activation a quarter of the pixels.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class Net(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            stage(1, width),
            stage(width, 2 * width),
            nn.Flatten(),
            nn.Linear(2 * width * 7 * 7, 128, bias=False),
            nn.BatchNorm1d(128),
            nn.ReLU(),
            nn.Dropout(0.2),
            nn.Linear(128, 10),
        )

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        pixels = (images.float() - PIXEL_MEAN) / PIXEL_STD
        # The channel is last in memory, which is the faster layout for a CPU's convolution and pooling.
        logits = self.layers(pixels.unsqueeze(3).permute(0, 3, 1, 2))
        return {"loss": F.cross_entropy(logits, labels), "accuracy": (logits.argmax(1) == labels).float().mean()}


def build(width: int = 32) -> nn.Module:
    return Net(width)


def fashion(split: str) -> TensorDataset:
    """The "train" or "test" split: 28 x 28 images as bytes, and their labels."""
    prefixes = {"train": "train", "test": "t10k"}
    if split not in prefixes:
        raise ValueError(f"split must be 'train' or 'test', not {split!r}")
    folder = find_data()
    images = read_idx(folder / f"{prefixes[split]}-images-idx3-ubyte.gz", header=16)
    labels = read_idx(folder / f"{prefixes[split]}-labels-idx1-ubyte.gz", header=8)
    return TensorDataset(images.view(-1, 28, 28), labels.long())


def read_idx(file: Path, header: int) -> Tensor:
    content = gzip.decompress(file.read_bytes())
    if hashlib.sha256(content).hexdigest() != SHA256[file.name]:
        raise ValueError(f"{file} has the wrong checksum. Delete it to have it fetched again.")
    return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header)


def find_data() -> Path:
    """Returns the folder of the four files, which are fetched into the user's cache unless Debian's are installed."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fashion-mnist"
    for folder in (DEBIAN_FOLDER, cache):
        if all((folder / name).exists() for name in SHA256):
            return folder
    print(f"Fetching Fashion-MNIST (30 MB) into {cache}", file=sys.stderr)
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        fetched = fetch_with_apt(Path(scratch)) or fetch_from_publisher(Path(scratch))
        for name in SHA256:
            (fetched / name).replace(cache / name)
    return cache


def fetch_with_apt(scratch: Path) -> Path | None:
    if not shutil.which("apt-get"):
        return None
    # With package lists of its own, apt needs no root.
    (scratch / "lists/partial").mkdir(parents=True)
    apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={scratch}/lists", "-o", f"Dir::Cache={scratch}"]
    run = functools.partial(subprocess.run, cwd=scratch, capture_output=True, text=True)
    try:
        run([*apt, "update"], check=False)  # One unreachable source need not matter.
        run([*apt, "download", "dataset-fashion-mnist"], check=True)
        run(["dpkg", "--extract", *scratch.glob("*.deb"), "."], check=True)
    except subprocess.CalledProcessError as error:
        print(f"apt could not supply it, so trying its publisher: {error.stderr.strip()}", file=sys.stderr)
        return None
    return scratch / DEBIAN_FOLDER.relative_to("/")


def fetch_from_publisher(scratch: Path) -> Path:
    from torchvision.datasets import FashionMNIST  # Slow to import, and seldom needed.

    return Path(FashionMNIST(scratch, download=True).raw_folder)
