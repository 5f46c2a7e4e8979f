"""Pair the calls of two runs by what their programs compute, not by the order in which those were built."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from cinnbisect.analysis.align.by_origin import align_by_origin
from cinnbisect.analysis.align.by_structure import Alignment, Unit, align
from cinnbisect.analysis.align.by_values import Learned
from cinnbisect.analysis.align.subgraphs import Cutter
from cinnbisect.model.graph import Graph
from cinnbisect.model.run import Call, Program, Run
from cinnbisect.model.tensor import Tensor, UnkeptTensor


@dataclass(eq=False)
class ProgramPair:
    """What is worked out once for two programs, and serves all of their calls."""

    base: Program
    other: Program
    alignment: Alignment
    cutter: Cutter
    learned: Learned = field(default_factory=Learned)


@dataclass
class CallPair:
    programs: ProgramPair
    index: int
    call: Call
    base_index: int | None
    base_values: Mapping[int, Tensor]  # by value of the base program's ops


def _same_ops(left: Graph, right: Graph) -> bool:
    return left is right or (
        left.values == right.values
        and len(left.nodes) == len(right.nodes)
        and all(
            (a.name, a.inputs, a.outputs, a.attrs) == (b.name, b.inputs, b.outputs, b.attrs)
            for a, b in zip(left.nodes, right.nodes)
        )
    )


def _is_one_op(alignment: Alignment, unit: Unit) -> bool:
    return bool(unit.ops) and not unit.name and alignment.kernels.nodes[unit.kernels[0]].was is not None


def _pair_programs(base: Program, other: Program) -> ProgramPair:
    same = _same_ops(base.ops, other.ops)
    alignment = align(other.ops, other.kernels) if same else align_by_origin(base.ops, other.kernels)
    return ProgramPair(
        base,
        other,
        alignment,
        Cutter(
            alignment.ops,
            (unit.ops[0] for unit in alignment.units if unit.survivor or _is_one_op(alignment, unit)),
        ),
    )


def _identities(run: Run, keys: Mapping[str, str]) -> Iterator[tuple[object, ...]]:
    seen: Counter[tuple[object, ...]] = Counter()
    for call in run.calls:
        identity = (
            call.rank,
            call.process,
            call.step,
            keys.get(call.program.key, call.program.key),
            call.rerun,
        )
        seen[identity] += 1
        yield *identity, seen[identity]


def _keys_across_builds(base: Run, other: Run) -> dict[str, str]:
    """A key changes with an op's attributes, as between two Paddles. The ops and their lines do not."""

    def outlines(run: Run) -> dict[object, str]:
        programs = dict.fromkeys(call.program for call in run.calls)
        forward = (
            (p, [n for n in p.ops.nodes if n.phase == "forward" and n.kind != "constant"]) for p in programs
        )
        return {(p.name, *((n.origin, n.name, n.source) for n in nodes)): p.key for p, nodes in forward}

    if base.info.is_same_build(other.info):
        return {}
    known, keys = outlines(base), {call.program.key for call in base.calls}
    return {key: known[found] for found, key in outlines(other).items() if found in known and key not in keys}


def op_values(call: Call, aligned: dict[Program, Alignment]) -> Mapping[int, Tensor]:
    """A base run that was itself compiled has its ops' values only where structure pairs them."""
    program = call.program
    if program.kernels is program.ops:
        return call.tensors
    if program not in aligned:
        aligned[program] = align(program.ops, program.kernels)
    pairs = [*aligned[program].inputs.items()]
    pairs += [
        (value, anchors[0]) for unit in aligned[program].units for value, anchors in unit.anchors.items()
    ]
    return {base_value: call.tensors[value] for value, base_value in pairs if value in call.tensors}


def seen_in_memory(call: Call) -> Mapping[int, Tensor]:
    """Stand-ins for the base values with which the agent compared a large call's values."""
    return {
        base_value: UnkeptTensor(tensor.dtype, tensor.shape, tensor.rms, base_value)
        for tensor in call.tensors.values()
        for base_value in tensor.compared
    }


def pair_calls(base: Run, other: Run) -> tuple[list[CallPair], list[Call]]:
    """Return the other run's calls, in order of step, and the base's calls that it lacks.

    A call that the base lacks is paired with its own ops, so replay can still judge it.
    """
    of_programs = not all(call.is_function for call in other.calls)  # then whole functions are left out
    known = enumerate(zip(_identities(base, {}), base.calls))
    waiting = {identity: index for index, (identity, call) in known if not (of_programs and call.is_function)}
    programs: dict[tuple[Program, Program], ProgramPair] = {}
    aligned: dict[Program, Alignment] = {}
    by_key = {call.program.key: call.program for call in base.calls}
    pairs = []
    for index, (identity, call) in enumerate(
        zip(_identities(other, _keys_across_builds(base, other)), other.calls)
    ):
        if of_programs and call.is_function:
            continue
        base_index = waiting.pop(identity, None)
        partner = None if base_index is None else base.calls[base_index]
        reference = partner.program if partner else by_key.get(call.program.key, call.program)
        if (reference, call.program) not in programs:
            programs[reference, call.program] = _pair_programs(reference, call.program)
        values = seen_in_memory(call) or (op_values(partner, aligned) if partner else {})
        pairs.append(CallPair(programs[reference, call.program], index, call, base_index, values))
    pairs.sort(key=lambda pair: (pair.call.process, pair.call.step))
    return pairs, [base.calls[index] for index in waiting.values()]
