"""A package says which columns are labels or tokens, so that `mlctl` can check other data against it."""

import pytest

from export_harness import net, padded_tokens

LABELS = {"limit": 3, "ignored": -100}
TOKENS = {"limit": 11}


@pytest.mark.parametrize(
    ("loss", "ranges"),
    [
        ("F.cross_entropy(self.fc(self.tokens(x)).mT, y)", [[TOKENS], [LABELS]]),
        ("F.cross_entropy(self.fc(self.tokens(x.t().int())).view(-1, 3), y.t().reshape(-1))", [[TOKENS], [LABELS]]),
        ("F.cross_entropy(self.fc(self.tokens(x[:, :-1])).mT, y[:, 1:])", [[], []]),
        ("F.cross_entropy(self.fc(self.tokens(x // 2)).mT, x % 3, ignore_index=0)", [[], []]),
        ("(self.tokens(x).sum(2) * F.one_hot(x, 12).sum(2)).mean()", [[TOKENS, {"limit": 12}], []]),
        (
            "F.cross_entropy(self.tokens(x).repeat(1, 1, 3).mT, x, ignore_index=0)",
            [[TOKENS, {"limit": 12, "ignored": 0}], []],
        ),
        ("F.cross_entropy(self.fc(self.tokens(x.bool().long())).mT, y)", [[], [LABELS]]),
        ("F.cross_entropy(self.fc(self.tokens(x.clamp_(0, 10))).mT, y)", [[], [LABELS]]),
        ("F.cross_entropy(self.fc(self.tokens(x)).mT, (y.view(-1).clamp_(min=0), y)[1])", [[TOKENS], []]),
    ],
)
def test_ranges_are_recorded_for_columns_that_are_indices_as_they_stand(job, loss, ranges):
    package = job.trace(net(f"return {loss}", "self.tokens = nn.Embedding(11, 4)"), padded_tokens())
    for graph in ("train", "eval"):
        assert [column.get("index_ranges", []) for column in package.message[graph]["inputs"]] == ranges
