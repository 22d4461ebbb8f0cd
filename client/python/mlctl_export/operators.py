"""What the dispatcher's operators are: which exist in C++, and what they write, alias and draw."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from mlctl_export.graph import Node, nodes_in

# `Node.builtin` in package.proto.
BUILTINS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("getitem", "add", "sub", "mul", "truediv", "floordiv", "mod", "pow")},
    **{name: getattr(operator, name) for name in ("neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(math, name) for name in ("sqrt", "floor", "ceil", "trunc")},
    "min": min,
    "max": max,
    "round": round,
    "float": float,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "ite": lambda condition, chosen, other: chosen if condition else other,
}

# They may return their argument or a view of it, although their schemas do not say so.
_UNDECLARED_VIEWS = frozenset(
    {
        *("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", "type_as", "einsum", "meshgrid"),
        *("atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors", "sum_to_size", "to_dense", "cartesian_prod"),
        *("_unsafe_view", "unsafe_split", "unsafe_chunk", "unsafe_split_with_sizes", "conj_physical"),
    }
)
# They update running statistics, although their schemas do not say so, when the argument named here is true.
NORMS = {"batch_norm": "training", "native_batch_norm": "training", "instance_norm": "use_input_stats"}
RUNNING_STATISTICS = ("running_mean", "running_var")
CLASS_LOSSES = frozenset({"cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss2d"})


@functools.cache
def resolve(name: str) -> Any:
    """The operator that a name such as "aten::add.Tensor" stands for."""
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def name_of(op: Any) -> str:
    schema = op._schema
    return str(schema.name + (f".{schema.overload_name}" if schema.overload_name else ""))


@functools.cache
def objection(name: str) -> str:
    """Why workers lack the operator, or an empty string. Which of theirs they allow is for `mlctl` to check."""
    if not name.startswith("aten::"):
        return "is a custom operator, which workers do not have"
    entry: str = torch._C._dispatch_dump(name)
    origin = next((line for line in entry.splitlines() if line.startswith("debug:")), None)
    if origin is None or ".py:" in origin or "/dev/null" in origin:
        return "exists only in Python or TorchScript, which workers do not run"
    return ""


def argument(node: Node, name: str) -> Any:
    """An operator's argument, or its default."""
    if name in node.args:
        return node.args[name]
    return next((arg.default_value for arg in resolve(node.target)._schema.arguments if arg.name == name), None)


def updates_statistics(node: Node) -> bool:
    return node.op_name in NORMS and node.args[NORMS[node.op_name]] is not False


def written_by(node: Node) -> list[Node]:
    if node.kind != "op":
        return []
    names = [arg.name for arg in resolve(node.target)._schema.arguments if arg.alias_info and arg.alias_info.is_write]
    if updates_statistics(node):
        names += RUNNING_STATISTICS
    return list(nodes_in([node.args.get(name) for name in names]))


def aliased_by(node: Node) -> list[Node]:
    """The operands whose memory the node's value may share."""
    if node.op_name in _UNDECLARED_VIEWS or (node.kind == "builtin" and node.target == "getitem"):
        return node.operands()
    if node.kind != "op":
        return []
    return list(nodes_in([node.args.get(arg.name) for arg in resolve(node.target)._schema.arguments if arg.alias_info]))


def is_random(node: Node) -> bool:
    if node.kind != "op" or torch.Tag.nondeterministic_seeded not in resolve(node.target).tags:
        return False
    return argument(node, "train") is not False and all(argument(node, name) != 0 for name in ("dropout_p", "dropout"))
