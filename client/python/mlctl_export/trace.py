"""Builds the user's model, exports and checks its two graphs, and writes the package."""

from __future__ import annotations

import json
import math
from typing import Any

import torch

from mlctl_export import indices, rewrite, roles, tensor_file
from mlctl_export.capture import capture
from mlctl_export.columns import Data
from mlctl_export.eager import Eager
from mlctl_export.errors import ExportError
from mlctl_export.graph import Graph
from mlctl_export.loading import UserCode, short_name
from mlctl_export.lower import lower, refuse_unknown_builtins
from mlctl_export.model import Model, Outcome, State
from mlctl_export.split import Splitter
from mlctl_export.verify import Verifier, other_weights


def trace(request: dict[str, Any], seed: int, output: str) -> None:
    """Carries out `ExportRequest.trace`."""
    paths = request.get("paths", {})
    train_data = Data("data.train", request["train"], paths)
    val_data = Data("data.val", request["val"], paths) if "val" in request else None
    model = _build(request["model"], seed)

    training = Eager(model, train_data, train=True)
    if model.has_lazy_tensors():
        training.initialize_lazy_tensors()
    model.collect_tensors()
    first_pass = training.warm_up()
    roles.mark_trained(model, first_pass)
    first_pass.gradients.clear()
    state = _trial_state(training, first_pass)
    model.check_extra_state(state)

    graphs = {}
    graphs["train"], no_split_reason = _export(training, state)
    package: dict[str, Any] = {"no_split_reason": no_split_reason, "torch_version": str(torch.__version__)}
    try:
        validation = Eager(model, val_data or train_data, train=False)
        validation.warm_up()
        graphs["eval"], _ = _export(validation, state)
    except ExportError as error:
        if val_data is not None:
            raise
        package["no_eval_reason"] = str(error)
    _write(output, model, graphs, package)


def _build(spec: dict[str, Any], seed: int) -> Model:
    code = UserCode(seed)
    module = code.call(spec["python"], spec.get("args", {}))
    if not isinstance(module, torch.nn.Module):
        what = "None" if module is None else f"a value of type {type(module).__name__}"
        raise ExportError(f"{short_name(spec['python'])} returned {what}. It should return a torch.nn.Module.")
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise ExportError("the model holds a TorchScript module, which cannot be exported. Return it unscripted.")
    if any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
        raise ExportError("the model has tensors on the meta device, which hold no values. Build it on the CPU.")
    # Tracing never takes the inference path of nn.Transformer, which treats padding differently, and sees through
    # torch.compile. Eager PyTorch has to do the same to be compared with it.
    torch.backends.mha.set_fastpath_enabled(False)
    torch.compiler.set_stance("force_eager")
    return Model(module, spec.get("eval_modules", []), code.modules())


def _trial_state(training: Eager, first_pass: Outcome) -> State:
    state = other_weights(training.model, first_pass, additive=True)
    try:
        if math.isfinite(training.run(training.example(), state).outputs["loss"]):
            return state
    except ExportError:
        pass
    # The model needs some weights to keep their sign.
    del state
    return other_weights(training.model, first_pass, additive=False)


def _export(eager: Eager, state: State) -> tuple[Graph, str]:
    """Returns the graph, and why a batch may not be split."""
    captured = capture(eager)
    graph = lower(captured, eager)
    rewrite.simplify(graph)
    refuse_unknown_builtins(graph)
    roles.settle_writes(graph, eager)
    rewrite.add_loss_count(graph)
    indices.check_indices(graph, eager)
    indices.record_ranges(graph)
    rows = eager.data.unusual_rows(indices.ignored_labels(graph))
    verifier = Verifier(graph, eager, state, rows)
    # A term of the loss may be on only late in the job, or only at its start.
    steps = dict.fromkeys([eager.counters["step"], 0])
    try:
        verifier.check()
        verifier.set_row_limits(captured.guards)
        return graph, next(filter(None, (Splitter(graph, eager, state, rows, step).compare() for step in steps)), "")
    finally:
        # The checks unload the module, which the user's code can still reach.
        eager.model.load({})


def _write(output: str, model: Model, graphs: dict[str, Graph], package: dict[str, Any]) -> None:
    used = {tensor for graph in graphs.values() for tensor in graph.tensors()}
    tensors = [tensor for tensor in model.tensors if tensor.kind != "constant" or tensor.keys or tensor in used]
    positions = {tensor: index for index, tensor in enumerate(tensors)}
    package = {
        "tensors": [tensor.to_json() for tensor in tensors],
        **{name: graph.to_json(positions) for name, graph in graphs.items()},
        **package,
    }
    text = json.dumps(package, separators=(",", ":"), allow_nan=False)
    metadata = {"format": "mlctl.package", "version": "1", "package": text}
    tensor_file.write_whole(output, {tensor.name: tensor.value for tensor in tensors}, metadata)
