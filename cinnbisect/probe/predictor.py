"""Run a model in Paddle Inference's Predictor. The other side is ``agent/workers/predictor.py``."""

from __future__ import annotations

import dataclasses
import functools
import re
import signal
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cinnbisect.agent.common import wire
from cinnbisect.agent.common.agreement import Copy
from cinnbisect.agent.common.error_text import error_line
from cinnbisect.agent.common.predictor_config import CINN_FLAG, DEVICE_METHODS, Setting
from cinnbisect.model.tensor import DTYPES, Array, ArrayTensor, Tensor
from cinnbisect.probe.model_files import SavedModel
from cinnbisect.runner.entry_points import Entry
from cinnbisect.runner.env import COMPILE_SECONDS, SLOWDOWN
from cinnbisect.runner.environment import environment
from cinnbisect.runner.worker import START_SECONDS, Reply, Worker

Feeds = dict[str, Array]  # the inputs of one call, by name

IN_PLACE = "inplace_pass"  # lets an op write its output over an input that nothing else needs
PLACEMENT = "onednn_placement_pass"  # hands every op that oneDNN has over to it
UNOPTIMISED = (
    Setting("switch_ir_optim", [False]),  # this stops only the passes of Paddle 2's format
    Setting("set_optimization_level", [0]),
    Setting("disable_mkldnn"),  # it is on by default
    Setting("delete_pass", [IN_PLACE]),  # even level 0 runs it
)
_PASS_LINE = re.compile(r"--- Running P?IR pass \[(\w+)\]")
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@dataclass(frozen=True)
class Case:
    """A model, the calls to make of it, and the two Predictors to compare."""

    model: SavedModel  # as `checked_copy` returns it, because Paddle is given its path
    calls: Sequence[Feeds]  # of one Predictor, in order
    settings: Sequence[Setting]
    reference: Sequence[Setting]
    handles: bool = True  # otherwise the inputs are passed as `predictor.run([...])`

    def replace(self, **changes: Any) -> Case:
        return dataclasses.replace(self, **changes)

    @property
    def uses_handles(self) -> bool:
        """The handles take bfloat16 for integers, and give it back as a float32 array of garbage."""
        program = self.model.program
        kinds = [*program.inputs.values(), *(program.values[n].type for n in program.outputs.values())]
        return self.handles and not any(kind and kind.dtype == "bfloat16" for kind in kinds)


def deleting(passes: Iterable[str]) -> list[Setting]:
    return [Setting("delete_pass", [name]) for name in passes]


def unoptimised(settings: Sequence[Setting]) -> list[Setting]:
    """Return the settings of a Predictor on the same device, in full precision, that rewrites nothing."""
    # The first two arguments place the model. A third, or `precision_mode`, would lower its precision.
    device = [
        Setting(s.method, s.args[:2], {k: v for k, v in s.kwargs.items() if k != "precision_mode"})
        for s in settings
        if s.method in DEVICE_METHODS
    ]
    return [*device, *UNOPTIMISED]


@dataclass
class Prediction:
    outputs: list[list[Tensor]]  # of each call that ended
    failure: str = ""  # why the next call did not
    interrupted: bool = False  # from outside, which says nothing about the model
    created: bool = True  # otherwise it failed before the first call, most likely in a pass
    log: str = ""

    @property
    def passes(self) -> list[str]:
        """The passes that were started, as the log spells them. ``pass_builder()`` lists only Paddle 2's."""
        return list(dict.fromkeys(_PASS_LINE.findall(self.log)))


class PredictorWorker:
    def __init__(self, python: str, variables: Mapping[str, str], timeout: float | None = None) -> None:
        self.python, self.variables, self._timeout = python, dict(variables), timeout
        # The flag would turn CINN on in the unoptimised Predictor too. The other one has `enable_cinn`.
        self.env = environment(variables) | {CINN_FLAG: "0"}
        self._worker = Worker(python, Entry.PREDICT, self.env)
        self._directory = tempfile.TemporaryDirectory(prefix="cinnbisect-")
        self.scratch = Path(self._directory.name)
        self._slowest = 0.0  # of the Predictors that worked, in seconds

    def __enter__(self) -> PredictorWorker:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.close()
        self._directory.cleanup()

    @functools.cached_property
    def _facts(self) -> dict[str, Any]:
        return (
            self._worker.start().fields | self._worker.ask({"task": "describe"}, None, START_SECONDS).fields
        )

    @property
    def paddle(self) -> str:
        return str(self._facts.get("paddle", ""))

    @property
    def device(self) -> str:
        """The one that this Paddle uses unless it is told otherwise."""
        return str(self._facts.get("device", "cpu"))

    @property
    def time_limit(self) -> float:
        """As with the two runs of a script, the first has no limit, and sets a generous one for the rest."""
        derived = round(SLOWDOWN * self._slowest + COMPILE_SECONDS) if self._slowest else float("inf")
        return self._timeout or derived

    def why_no_cinn(self) -> str:
        return str(self._facts.get("no_cinn", ""))

    def predict(self, case: Case, settings: Sequence[Setting]) -> Prediction:
        arrays = {id(array): array for feeds in case.calls for array in feeds.values()}  # each is sent once
        names, log = list(case.model.program.outputs), self.scratch / "log.txt"
        request = {
            "task": "predict",
            "program": str(case.model.path.absolute()),
            "parameters": str(case.model.parameters.absolute()) if case.model.parameters else "",
            "settings": [dataclasses.asdict(setting) for setting in settings],
            "calls": [{name: id(array) for name, array in feeds.items()} for feeds in case.calls],
            "outputs": names,
            "handles": case.uses_handles,
            "log": str(log),
        }
        log.write_bytes(b"")
        started, limit = time.monotonic(), self.time_limit
        reply = self._worker.ask(request, {key: (a, a.dtype.name) for key, a in arrays.items()}, limit)
        if reply.done:
            self._slowest = max(self._slowest, time.monotonic() - started)
        tensors, count = list(as_tensors(reply.arrays).values()), len(names)
        return Prediction(
            [tensors[start : start + count] for start in range(0, len(tensors), count)],
            _failure(reply, limit),
            interrupted=not reply.timed_out and -reply.status in _FROM_OUTSIDE,
            created=bool(reply.fields.get("created")),
            log=log.read_text("utf-8", "replace"),
        )


def _failure(reply: Reply, limit: float) -> str:
    if reply.done:
        return ""
    if reply.timed_out:
        return f"still running after {limit:g} s"
    return error_line(reply.error).rstrip(".") if reply.error else reply.death.removeprefix("killed by ")


def as_tensors(arrays: wire.Arrays) -> dict[int, Tensor]:
    return {number: ArrayTensor(array.view(DTYPES[dtype])) for number, (array, dtype) in arrays.items()}


def as_copy(array: Array) -> Copy:
    """Return an array as the agent holds it. NumPy alone has neither bfloat16 nor float8."""
    is_narrow = array.dtype.name.startswith(("bfloat", "float8"))
    return array.view("uint16" if array.itemsize == 2 else "int8") if is_narrow else array, array.dtype.name
