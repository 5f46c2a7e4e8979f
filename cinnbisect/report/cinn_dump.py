"""A bare CINN dump in the project's own types: programs and groups, without tensors."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from cinnbisect.agent.common import cinn_dump
from cinnbisect.agent.common.cinn_dump import Op, Type
from cinnbisect.model.errors import InputError
from cinnbisect.model.graph import Graph, Node, Value
from cinnbisect.model.result import Check, Group, Pair
from cinnbisect.model.run import Call, Program, Run, RunInfo

ADVICE = "CINN writes its groups to fusion_op_programs.py, in the directory FLAGS_logging_pir_py_code_dir"


def read_dump(path: Path) -> tuple[Run, list[Group]]:
    try:
        programs = cinn_dump.read(path)
    except cinn_dump.DumpError as error:
        raise InputError(f"cannot use {path} as a CINN dump: {error}. {ADVICE}.") from error
    run = Run(RunInfo(path.name, str(path)))
    groups: list[Group] = []
    for program in programs:
        builder = _Builder(program, len(run.calls), groups)
        builder.add_block(program.ops, frozenset())
        graphs = Graph(builder.ops, builder.values), Graph(builder.kernels, builder.values)
        run.calls.append(Call(Program(program.name, program.name, *graphs), {}))
    return run, groups


class _Builder:
    """Lists a program twice, with one numbering of values: its fusion ops unfolded, and whole."""

    def __init__(self, program: cinn_dump.DumpedProgram, call: int, groups: list[Group]) -> None:
        self._name, self._call, self._groups = program.name, call, groups
        self._fusions = {id(fusion.op): fusion for fusion in program.fusions()}
        self.ops: list[Node] = []
        self.kernels: list[Node] = []
        self.values: list[Value] = []
        self._numbers: dict[str, int] = {}
        self._writers: list[frozenset[int]] = []  # by value: the nearest groups that it comes from

    def add_block(self, block: list[Op], entering: frozenset[int]) -> frozenset[int]:
        """``entering`` are the groups that the block's arguments come from. Return those of its results."""
        writers: frozenset[int] = frozenset()
        for op in block:
            if id(op) in self._fusions:
                self._add_fusion(self._fusions[id(op)], entering)
                continue
            inputs = self._read(op.inputs, op.input_types, entering)
            writers = self._nearest_writers(inputs)
            writers = writers.union(*[self.add_block(inner, writers) for inner in op.blocks])
            node = Node(op.name, inputs, self._write(op, writers), attrs=op.attrs)
            self.ops.append(node)
            self.kernels.append(node)
        return writers

    def _add_fusion(self, fusion: cinn_dump.Fusion, entering: frozenset[int]) -> None:
        group = Group(len(self._groups), self._name, "forward", [fusion.op.name], fusion.members, [])
        inputs, own = self._read(fusion.inputs, fusion.input_types, entering), frozenset([group.id])
        outputs: tuple[int, ...] = ()
        for op in fusion.op.blocks[0]:
            operands = self._read(op.inputs, op.input_types, entering)
            if op.name == "cf.yield":
                outputs = operands
            elif op.name in cinn_dump.PLUMBING:
                self._numbers.update(zip(op.outputs, operands))
            else:
                group.op_nodes.append(len(self.ops))
                self.ops.append(Node(op.name, operands, self._write(op, own), attrs=op.attrs))
        self._numbers.update(zip(fusion.op.outputs, outputs))
        group.kernel_nodes, group.parents = [len(self.kernels)], sorted(self._nearest_writers(inputs))
        group.inputs, group.outputs = ([Pair(value, None) for value in side] for side in (inputs, outputs))
        group.checks = [Check(self._call, None, 0, 0, "unchecked")]
        self.kernels.append(Node(fusion.op.name, inputs, outputs, attrs=f"id={fusion.op.id}"))
        self._groups.append(group)

    def _nearest_writers(self, values: Iterable[int]) -> frozenset[int]:
        return frozenset().union(*(self._writers[value] for value in values))

    def _read(self, names: list[str], types: list[Type], entering: frozenset[int]) -> tuple[int, ...]:
        """A name that nothing has assigned is an argument of the block."""
        return tuple(
            self._numbers[name] if name in self._numbers else self._new(name, kind, entering)
            for name, kind in zip(names, types)
        )

    def _write(self, op: Op, writers: frozenset[int]) -> tuple[int, ...]:
        return tuple(self._new(name, kind, writers) for name, kind in zip(op.outputs, op.output_types))

    def _new(self, name: str, kind: Type, writers: frozenset[int]) -> int:
        self._numbers[name] = len(self.values)
        self.values.append(Value(kind[0], tuple(kind[1])))
        self._writers.append(writers)
        return self._numbers[name]
