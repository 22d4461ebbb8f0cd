"""Runs a graph as a worker would, so that what is checked is what is written."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from mlctl_export import operators
from mlctl_export.graph import Graph, Node, Role, substitute
from mlctl_export.model import Outcome, State, as_float

# Given an operator's node and its evaluated arguments, returns its value.
Caller = Callable[[Node, dict[str, Any]], Any]


def call_operator(node: Node, args: dict[str, Any]) -> Any:
    with torch.autocast("cpu", node.autocast) if node.autocast else contextlib.nullcontext():
        return operators.resolve(node.target)(**args)


def evaluate(nodes: Iterable[Node], leaves: Mapping[Node, Any], call: Caller = call_operator) -> dict[Node, Any]:
    values = dict(leaves)
    grad_enabled = torch.is_grad_enabled()
    for node in nodes:
        if node in values:
            continue
        args = {name: substitute(value, values.__getitem__) for name, value in node.args.items()}
        if node.kind == "builtin":
            values[node] = operators.BUILTINS[node.target](*args.values())
        else:
            with torch.set_grad_enabled(grad_enabled and not node.no_grad):
                values[node] = call(node, args)
    return values


def make_leaves(
    graph: Graph, batch: Sequence[torch.Tensor], counters: Mapping[str, int], state: State
) -> dict[Node, torch.Tensor]:
    """What a task starts from. Only buffers that training writes are copied."""
    leaves = {}
    for node in graph.nodes:
        if node.kind == "input":
            leaves[node] = batch[node.target]
        elif node.kind == "counter":
            leaves[node] = torch.tensor(counters[node.target])
        elif node.kind == "tensor":
            value = state.get(node.target, node.target.value).detach()
            if graph.train and node.target.role == Role.ACCUMULATED:
                value = torch.zeros_like(value)
            elif graph.train and node.target.role == Role.REPLACED:
                value = value.clone()
            leaves[node] = value.requires_grad_(node.target.requires_grad)
    return leaves


def forward(graph: Graph, leaves: Mapping[Node, Any], call: Caller = call_operator) -> tuple[Any, dict[str, float]]:
    """The loss as a tensor, and all the outputs as numbers."""
    with torch.set_grad_enabled(graph.train):
        values = evaluate(graph.nodes, leaves, call)
    return values[graph.outputs["loss"]], {name: as_float(values[node]) for name, node in graph.outputs.items()}


def run_graph(graph: Graph, leaves: dict[Node, torch.Tensor], scale: float = 1.0) -> Outcome:
    """One pass. The outcome's buffers are what the task left, before any commit."""
    loss, outputs = forward(graph, leaves)
    outcome = Outcome(outputs)
    tensors = {node.target: value for node, value in leaves.items() if node.kind == "tensor"}
    trainable = {tensor: value for tensor, value in tensors.items() if tensor.requires_grad}
    if graph.train and loss.requires_grad and trainable:
        gradients = torch.autograd.grad(loss, list(trainable.values()), torch.full_like(loss, scale), allow_unused=True)
        outcome.gradients = {
            t: gradient for t, gradient in zip(trainable, gradients, strict=True) if gradient is not None
        }
    outcome.buffers = {t: value.detach() for t, value in tensors.items() if t.role in (Role.ACCUMULATED, Role.REPLACED)}
    return outcome
