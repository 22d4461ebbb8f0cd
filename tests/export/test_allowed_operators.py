"""The operators that workers allow are real, leave out the dangerous ones, and cover what the exporter emits."""

import pytest
import torch

from export_harness import ROOT, net, padded_tokens, points
from mlctl_export import operators

ALLOWED = [line for line in (ROOT / "core/files/operators.txt").read_text().splitlines() if not line.startswith("#")]

MODELS = {
    "vision": (
        lambda: (torch.randn(40, 2, 6, 6), torch.randint(3, (40,))),
        net(
            """
            h = F.interpolate(self.body(F.pad(x, (1, 1, 1, 1), "circular")), size=4, mode="bilinear", antialias=True)
            h = F.adaptive_avg_pool2d(F.pixel_shuffle(h, 2), 2)
            return F.cross_entropy(self.fc(h.view(len(h), -1)), y)
            """,
            """
            self.body = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2))
            self.body.extend([nn.ConvTranspose2d(4, 4, 2), nn.GroupNorm(2, 4), nn.SiLU(), nn.Dropout2d()])
            """,
        ),
    ),
    "text": (
        padded_tokens,
        net(
            """
            h = self.body(self.lstm(self.tokens(x))[0], src_key_padding_mask=y < 0)
            return F.cross_entropy(self.fc(h).mT, y, torch.tensor([1.0, 2, 3]))
            """,
            """
            self.tokens, self.lstm = nn.Embedding(11, 4), nn.LSTM(4, 4, batch_first=True)
            self.body = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
            """,
        ),
    ),
    "distributions": (
        points,
        net("""
            d = torch.distributions.Normal(self.fc(x + torch.randn_like(x)), 1.0)
            return (d.rsample() * torch.distributions.Gamma(d.mean.exp(), 1.0).rsample()).mean()
        """),
    ),
    "linalg, fft, special and weight norm": (
        points,
        net(
            """
            h = torch.special.expit(torch.fft.rfft(self.fc(x)).abs())
            return torch.linalg.vector_norm(torch.einsum("bi,bj->bij", h, h)) + torch.cdist(x, x).mean()
            """,
            "nn.utils.parametrizations.weight_norm(self.fc)",
        ),
    ),
    "writes, masks and item()": (
        points,
        net(
            """
            x /= 2; h = self.fc(x - self.mean); h[:, 0] = 0; self.mean = 0.9 * self.mean + x.mean(0)
            return h[(y >= 0) & ~y.isnan()].square().sum() / x.numel() * x.abs().max().item()
            """,
            "self.register_buffer('mean', torch.ones(4))",
        ),
    ),
}


def name_of(op):
    return op.removeprefix("aten::").partition(".")[0]


def test_list_is_sorted_without_repeats():
    assert sorted(set(ALLOWED)) == ALLOWED


def test_every_name_is_registered_in_cpp():
    registered = {name_of(op) for op in torch._C._dispatch_get_all_op_names() if not operators.objection(op)}
    assert not set(ALLOWED) - registered


def test_dangerous_operators_are_absent():
    dangerous = {
        *("from_file", "save", "_print", "set_", "set_data", "resize_", "record_stream", "pin_memory", "retain_grad"),
        *("_unsafe_index", "_unsafe_index_put", "_reshape_alias", "sparse_coo_tensor", "_indices", "_fused_adam_"),
    }
    families = ("backward", "cudnn", "cufft", "miopen", "mkldnn", "fbgemm", "quantized", "nested", "_test_")
    assert not [name for name in ALLOWED if name in dangerous or any(family in name for family in families)]


def test_other_operators_reach_mlctl_with_the_line_that_it_refuses(job):
    package = job.trace(net("return F.cross_entropy(self.fc(x.clone().set_(2 * x)), y)"), points())
    (node,) = (node for node in package.train["nodes"] if "op" in node and name_of(node["op"]) not in ALLOWED)
    assert name_of(node["op"]) == "set_" and node["source"].startswith("model.py:")


@pytest.mark.parametrize("name", MODELS)
def test_exported_graphs_use_only_allowed_operators(job, name):
    make_data, source = MODELS[name]
    package = job.trace(source, make_data(), make_data())
    emitted = {name_of(op) for op in package.ops("train") + package.ops("eval")}
    assert emitted and not emitted - set(ALLOWED)
