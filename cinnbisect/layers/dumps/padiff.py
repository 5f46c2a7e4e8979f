"""Read a dump of PaDiff's as a trace."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from cinnbisect.formats.foreign import padiff
from cinnbisect.formats.run_files import damaged
from cinnbisect.layers import layouts
from cinnbisect.layers.trace import STATISTICS, Layer, LayerCall, ModelTrace, Slot, Weights, plain_kind
from cinnbisect.model.tensor import Array, ArrayTensor

_UNSAVED = ArrayTensor(np.empty(0, np.float32))  # PaDiff keeps an input's gradient, and not the input


def read_padiff(directory: Path) -> ModelTrace:
    report = padiff.read(directory, padiff.REPORT, padiff.CallReport)
    files = {name: padiff.read(directory, name, padiff.Parameters) for name in padiff.PARAMETER_FILES}
    first = report or next(found for found in files.values() if found)
    if first.framework not in ("paddle", "torch"):
        raise damaged(directory, f"its framework is {first.framework!r}, and not paddle or torch")
    trace = ModelTrace(first.model_name, first.framework, {}, from_padiff=True)
    for name, found in files.items():
        if found is not None:
            # A dump does not say whether the optimizer had run, so its weights count as the step's result.
            if name != "grads.json":
                trace.after = _weights(trace, directory, found.tree, "weights")
            if name != "weights.json":
                trace.grads = _weights(trace, directory, found.tree, "grads")
    if report is not None:
        roots = report.tree if isinstance(report.tree, list) else [report.tree]
        trace.calls = [_call(trace, directory, root, "") for root in roots]
        for number, route in enumerate(report.layer_map.route if report.layer_map else ()):
            entry = _path(trace, route)
            for layer in trace.layers.values():
                if layer.path == entry or layer.path.startswith(f"{entry}."):
                    layer.mapped = number
    trace.layers.setdefault("", Layer("", trace.name))
    place = re.search(r"(?:step_(\d+)/)?rank_(\d+)$", directory.resolve().as_posix())
    trace.step, trace.rank = (int(place[1] or 0), int(place[2])) if place else (0, 0)
    return trace


def _path(trace: ModelTrace, route: str) -> str:
    return route.removeprefix(trace.name).removeprefix(".")


def _weights(trace: ModelTrace, directory: Path, root: padiff.LayerNode, part: str) -> Weights:
    found: Weights = {}

    def arrays(node: padiff.LayerNode, whole: bool, prefix: str = "") -> dict[str, Array]:
        files = getattr(node, part).items()
        own = {prefix + name: padiff.read_array(directory, file) for name, file in files if file}
        # Attention keeps its weights in sublayers. A recurrent layer's sublayers only repeat its weights.
        for child in node.children if whole and plain_kind(node.name) == layouts.ATTENTION else ():
            own.update(arrays(child, False, f"{child.route.rpartition('.')[2]}."))
        return own

    def visit(node: padiff.LayerNode, path: str, place: tuple[int, int]) -> None:
        whole = layouts.counts_as_one_layer(trace.framework, node.name)
        layer = trace.layers.setdefault(path, Layer(path, node.name, node.name, place=place))
        layer.hidden = not node.available
        own = layouts.common_layout(trace.framework, node.name, arrays(node, whole))
        found[path] = {name: ArrayTensor(array) for name, array in own.items()}
        layer.shapes = layer.shapes | {name: array.shape for name, array in own.items()}
        if part == "weights" and layouts.norm_kind(layer):
            layer.identity = layouts.identity_names(own)
        for number, child in enumerate([] if whole else node.children):
            visit(child, _path(trace, child.route), (number, len(node.children)))

    visit(root, "", (0, 1))
    return found


def _call(trace: ModelTrace, directory: Path, node: padiff.CallNode, path: str) -> LayerCall:
    trace.layers.setdefault(path, Layer(path, node.name, node.name))
    call = LayerCall(path, padiff.source_of(node.stack))
    attention = plain_kind(node.name) == layouts.ATTENTION
    for number, entry in enumerate(node.fwd_outputs[:1] if attention else node.fwd_outputs):
        if entry:
            label = str(number) if len(node.fwd_outputs) > 1 else ""
            call.outputs.append(Slot(label, ArrayTensor(padiff.read_array(directory, entry))))
    for number, entry in enumerate(node.bwd_grads):
        if entry:
            gradient = ArrayTensor(padiff.read_array(directory, entry))
            call.inputs.append(Slot(str(number), _UNSAVED, gradient, tracked=True))
    whole = layouts.counts_as_one_layer(trace.framework, node.name)
    for child in [] if whole else node.children:
        # PaDiff gives an API call no path. Make one up, so that it is paired like a layer without weights.
        inner = f"{path}.{child.name.rpartition('.')[2]}()".lstrip(".") if child.type == "api" else None
        if inner is not None:
            trace.layers.setdefault(inner, Layer(inner, child.name.rpartition(".")[2], "api"))
        call.children.append(_call(trace, directory, child, inner or _path(trace, child.route)))
    return call


def drop_unpaired_statistics(base: ModelTrace, other: ModelTrace) -> bool:
    """torch keeps running statistics in buffers, which PaDiff does not save. Say if any were dropped."""
    if not any(trace.from_padiff and trace.framework == "torch" for trace in (base, other)):
        return False
    holders = [layer for trace in (base, other) for layer in trace.layers.values() if "_mean" in layer.shapes]
    for layer in holders:
        layer.shapes = {name: shape for name, shape in layer.shapes.items() if name not in STATISTICS}
    return bool(holders)
