"""One trip through the compiler: the graph before, the graph after, and the taps."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from ..pir import ir
from ..pir.graph import GraphBuilder, Json
from ..pir.origins import Origin, TracedProgram
from ..pir.replay_copy import FlatProgram
from ..pir.taps import LONG_PROGRAM, Taps, worth_recording
from ..recording.captured import Captured
from ..watch.given import only_computes

Labels = tuple[dict[str, str], dict[str, str]]  # Paddle's name for each input label, then each output label


class Capture:
    def __init__(self, trace: TracedProgram, name: str, halves: dict[str, Any]) -> None:
        """``halves`` holds the forward program and, if there is one, the backward program."""
        self._trace, self._name = trace, name
        self._origins: dict[int, Origin] = {}
        for program in halves.values():
            self._origins.update(trace.take_origins(program))
        self._before = GraphBuilder(self._origins)
        self._flat = FlatProgram()
        self._halves: dict[str, Any] = {}
        self._uncompiled: dict[str, Any] = {}
        self._op_ids: list[int] = []
        self._dumps: dict[str, bytes] = {}
        self.renamed: dict[int, int] = {}  # by op id: the op whose place a kernel took, one for one
        self.bodies: dict[int, Json] = {}  # what the compiler says of a kernel, by op id

    @property
    def seen(self) -> bool:
        return bool(self._halves)

    def source_of(self, op: Any) -> Json | None:
        return self._origins[op.id()].site.source if op.id() in self._origins else None

    def before_compiling(self, program: Any) -> None:
        """Take the forward program, then the backward one."""
        half = "backward" if self._halves else "forward"
        self._halves[half] = program
        self._uncompiled[half] = program.clone()
        self._op_ids += [op.id() for op in ir.all_ops(program.global_block())]
        self._before.add(program, half)
        self._flat.add(program, self._before)

    def keep_dump(self, content: bytes) -> None:
        """Keep CINN's dump of the half that it has just compiled."""
        self._dumps[list(self._halves)[-1]] = content

    def finish(
        self,
        labels: Callable[[GraphBuilder], Labels],
        compiled: bool,
        place: Any,
        watched_untapped: bool = False,
    ) -> Captured:
        """``watched_untapped`` says that a fault in the reuse of buffers will show without the taps' help."""
        after = GraphBuilder(self._origins, self._before.positions if compiled else None)
        for half, program in self._halves.items():
            after.add(program, half)
        for identity, body in self.bodies.items():
            after.nodes[after.positions[identity]].update(body)
        for identity, old in self.renamed.items():
            if identity in after.positions and old in self._before.positions:
                after.nodes[after.positions[identity]]["was"] = self._before.positions[old]
        inputs, outputs = labels(self._before)
        before = _labelled(self._before, inputs, outputs)
        kernels = _labelled(after, inputs, outputs)
        states: dict[str, int] = {}
        watched: dict[str, int] = {}
        for label, name in inputs.items():
            number = self._before.input_names.get(name)
            written = number in self._before.written and not label.startswith("grad:")
            if number is None or not (written or (compiled and name in after.parameters)):
                continue
            if written:
                before["outputs"][f"state:{label}"] = self._before.written[number]
            (states if written else watched)[name] = kernels["outputs"][f"state:{label}"] = len(after.values)
            after.values.append(self._before.values[number])
        parameters = {name: after.input_names[name] for name in after.parameters}
        untapped = {half: program.clone() for half, program in self._halves.items()}
        changed = compiled and self._was_changed(untapped)
        keep = watched_untapped and len(after.nodes) > LONG_PROGRAM and only_computes(before)
        taps = self._tap(after, kernels, set(parameters.values()), place, keep)
        if not compiled:
            before = _without_compiler(before, kernels, states)
        ran = kernels if compiled else None
        return Captured(
            self._trace.key,
            self._name,
            before,
            ran,
            self._flat,
            taps,
            parameters,
            states,
            watched,
            self._uncompiled,
            untapped,
            changed,
            self._trace.names,
            self._dumps,
        )

    def _was_changed(self, compiled: dict[str, Any]) -> bool:
        ids = [op.id() for program in self._halves.values() for op in ir.all_ops(program.global_block())]
        # With the same ops, an attribute or an operand may still differ. The copies print alike if none does.
        return ids != self._op_ids or any(
            _text(self._uncompiled[half]) != _text(program) for half, program in compiled.items()
        )

    def _tap(
        self, after: GraphBuilder, graph: Json, parameters: set[int], place: Any, keep: bool
    ) -> dict[str, Taps[int]]:
        wanted = worth_recording(graph) - parameters
        taps = {}
        for half, program in self._halves.items():
            points = {n: point for n, point in after.points.items() if n in wanted and point.half == half}
            taps[half] = Taps(program, points, place, keep)
        return taps


def _text(program: Any) -> str:
    return re.sub(r"origin_id:\d+|\[id:\d+\]", "", str(program))


def _without_compiler(before: Json, after: Json, states: dict[str, int]) -> Json:
    """Both graphs are the same, so one serves. A state is then recorded as the value that was written."""
    numbers = {
        after["outputs"][label]: n for label, n in before["outputs"].items() if label.startswith("state:")
    }
    states.update({name: numbers[number] for name, number in states.items()})
    return before


def _labelled(builder: GraphBuilder, inputs: dict[str, str], outputs: dict[str, str]) -> Json:
    return builder.graph(
        {label: builder.input_names[name] for label, name in inputs.items() if name in builder.input_names},
        {label: builder.named[name] for label, name in outputs.items() if name in builder.named},
    )


def is_empty(program: Any) -> bool:
    return not any(op.name().startswith("pd_op.") for op in ir.all_ops(program.global_block()))
