"""Cut some ops out of a saved model, as a saved model of their own. The values keep their ids."""

from __future__ import annotations

import itertools
import json
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from cinnbisect.agent.common.predictor_config import PARAMETERS, PROGRAM
from cinnbisect.formats.foreign.paddle_tensor import copy_tensors
from cinnbisect.formats.foreign.pir_json import read_model
from cinnbisect.probe.model_files import SavedModel

Op = dict[str, Any]  # as the file has it: "#" is its name, "I" its operands, "O" its results, "%" an id

_SOURCES = ("pd_op.data", "pd_op.feed", "builtin.parameter")
_UNPACKING = ("builtin.split", "builtin.slice")  # these take the tensors out of a list that an op returns


def _results(op: Op) -> list[Op]:
    results = op["O"] if isinstance(op["O"], list) else [op["O"]]  # a parameter has one, and no list
    return [result for result in results if result["%"]]


def _operands(op: Op) -> Iterator[int]:
    """Yield what the op reads, and what the ops in its branches or its loop read."""
    yield from (operand["%"] for operand in op.get("I", ()))
    for region in op.get("regions", ()):
        for block in region["blocks"]:
            for inner in block["ops"]:
                yield from _operands(inner)


def _attribute(name: str, kind: str, value: object) -> Op:
    return {"N": name, "AT": {"#": kind, "D": value}}


def _flag(name: str) -> Op:
    return _attribute(name, "0.a_array", [{"#": "0.a_bool", "D": True}])


class ModelCutter:
    """Cuts between top-level ops, so a branch or a loop stays whole. An op goes by its first result's id."""

    def __init__(self, model: SavedModel) -> None:
        self.model, self._values = model, model.program.values
        self._document = json.loads(model.program.text)
        self._block = self._document["program"]["regions"][0]["blocks"][0]
        self._ops = {_results(op)[0]["%"]: op for op in self._block["ops"] if _results(op)}
        self._makers = {result["%"]: key for key, op in self._ops.items() for result in _results(op)}
        self._types = {result["%"]: result.get("TT") for op in self._ops.values() for result in _results(op)}
        self._reads = {key: [n for n in _operands(op) if n in self._makers] for key, op in self._ops.items()}
        self._constant: set[int] = set()  # the ops whose results do not depend on the model's inputs
        for key, reads in self._reads.items():
            is_input = self._values[key].name in model.program.inputs
            if not is_input and all(self._makers[n] in self._constant for n in reads):
                self._constant.add(key)

    @property
    def ops(self) -> tuple[int, ...]:
        """The ops that compute on the inputs. Constants, and the packing of lists, come along as needed."""
        helpers = (*_SOURCES, *_UNPACKING, "builtin.combine", "pd_op.fetch")
        return tuple(k for k in self._ops if k not in self._constant and self._values[k].op not in helpers)

    def makers_of(self, value: int) -> set[int]:
        """Return every op that has a part in computing a value."""
        return self._with_helpers([self._makers[value]], whole=True)

    def readers_of(self, value: int) -> list[int]:
        return [op for op in self.ops if value in self._reads[op]]

    def _input_name(self, number: int) -> str:
        return self._values[number].name or f"value_{number}"

    def cut(self, ops: Collection[int], directory: Path) -> SavedModel | None:
        """Write the model of some ops, unless none of their results is used.

        Whatever the other ops read becomes an output, so that no pass can fuse away a value that it
        has to keep in the whole model.
        """
        kept = self._with_helpers(ops, whole=False)
        read_outside = {n for key, reads in self._reads.items() if key not in kept for n in reads}
        # A constant is an output only where the model itself returns it.
        computed = {n for n, key in self._makers.items() if key in kept and self._values[n].type}
        wanted = [
            n
            for n in sorted(computed & read_outside)
            if self._makers[n] not in self._constant or n in self.model.program.outputs.values()
        ]
        return self._write(kept, wanted, directory) if wanted else None

    def computing(self, values: list[int], directory: Path) -> SavedModel:
        """Write a model that computes some values, in that order, from this one's inputs."""
        return self._write(set().union(*map(self.makers_of, values)), values, directory)

    def _with_helpers(self, ops: Iterable[int], whole: bool) -> set[int]:
        """Add the ops that make what cannot be fed: constants and lists. With ``whole``, nothing is fed."""
        kept, stack = set[int](), list(ops)
        while stack:
            if (key := stack.pop()) not in kept:
                kept.add(key)
                for number in self._reads[key]:
                    maker = self._makers[number]
                    if whole or maker in self._constant or self._values[number].type is None:
                        stack.append(maker)
        unpacking = (key for key in self._ops if self._values[key].op in _UNPACKING)
        return kept | {key for key in unpacking if all(self._makers[n] in kept for n in self._reads[key])}

    def _write(self, kept: set[int], outputs: list[int], directory: Path) -> SavedModel:
        fed = sorted({n for key in kept for n in self._reads[key] if self._makers[n] not in kept})
        new_ids = itertools.count(max(self._values) + 1)
        self._block["ops"] = [
            *map(self._input, fed),
            *(op for key, op in self._ops.items() if key in kept),
            *(self._output(number, column, next(new_ids)) for column, number in enumerate(outputs)),
        ]
        directory.mkdir(parents=True, exist_ok=True)
        (directory / PROGRAM).write_text(json.dumps(self._document, ensure_ascii=False), "utf-8")
        program = read_model(directory / PROGRAM)
        if not (program.parameters and self.model.parameters):
            (directory / PARAMETERS).unlink(missing_ok=True)
            return SavedModel(directory / PROGRAM, None, program)
        names = enumerate(sorted(self.model.program.parameters))
        copy_tensors(
            self.model.parameters,
            [n for n, name in names if name in program.parameters],
            directory / PARAMETERS,
        )
        return SavedModel(directory / PROGRAM, directory / PARAMETERS, program)

    def _input(self, number: int) -> Op:
        kind = self._values[number].type
        assert kind is not None
        attributes = [
            _attribute("name", "0.a_str", self._input_name(number)),
            _attribute("shape", "1.a_intarray", list(kind.shape)),
            _attribute("dtype", "1.a_dtype", kind.dtype),
            _attribute("place", "1.a_place", [0, 0, ""]),  # undefined, as in an exported model
        ]
        result = {"%": number, "TT": self._types[number]}
        return {"#": "1.data", "A": attributes, "I": [], "O": [result], "OA": [_flag("stop_gradient")]}

    def _output(self, number: int, column: int, new_id: int) -> Op:
        attributes = [_attribute("name", "0.a_str", f"output_{number}"), _attribute("col", "0.a_i32", column)]
        result, marks = (
            {"%": new_id, "TT": self._types[number]},
            [_flag("persistable"), _flag("stop_gradient")],
        )
        return {"#": "1.fetch", "A": attributes, "I": [{"%": number}], "O": [result], "OA": marks}
