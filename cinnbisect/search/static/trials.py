"""Write a case as a standalone script, and run it. Trials run this very script, so it is what was reduced."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from cinnbisect.agent.common.error_text import error_class, error_line
from cinnbisect.formats.snapshot_file import FunctionSnapshot
from cinnbisect.model.comparison import Tolerance
from cinnbisect.model.tensor import DTYPES, ArrayTensor, Tensor
from cinnbisect.numerics.compare import DEFAULT_RTOL
from cinnbisect.runner.worker import Reply
from cinnbisect.search.journal import CRASHES, Journal, Kind, TrialOutcome, crash_cause
from cinnbisect.search.reproducer import SCRIPT, TEMPLATES, carried
from cinnbisect.search.static.case import FunctionCase, build_case
from cinnbisect.search.worker import TrialWorker

DATA = "inputs.npz"
_GRADIENT = "gradient of"  # starts the name of such a result in the script

Judged = Literal["outputs", "state", "gradients"]  # what the script compares, besides the outputs


@dataclass(frozen=True)
class Setup:
    """All of a reproducer but its case."""

    kind: Kind  # of the fault
    judged: Judged
    device: str
    tolerance: Tolerance
    timeout: float
    error: str = ""  # the line that says what happened, for a fault of the kind "error"
    # Writing to an argument in place has faults of its own under to_static. A smaller case must not take that
    # up, as it would if a local variable became an argument.
    may_write_inputs: bool = True
    prim: bool = False
    env: dict[str, str] = field(default_factory=dict)

    @property
    def title(self) -> str:
        what = {"signal": "Crash", "error": "Error", "hang": "Hang"}.get(
            self.kind, f"Different {self.judged}"
        )
        return f"{what} under to_static{' with prim decomposition' * self.prim}, compared with eager mode"


def script_text(case: FunctionCase, setup: Setup) -> str:
    imports: list[str] = []
    definitions: list[str] = []
    for node in case.tree().body:
        (imports if isinstance(node, (ast.Import, ast.ImportFrom)) else definitions).append(ast.unparse(node))
    rtol, crash = setup.tolerance.rtol, setup.kind if setup.kind in CRASHES else ""
    modules = {
        "ctypes": crash == "signal",
        "faulthandler": crash == "hang",
        "os": setup.env or crash == "signal",
        "random": "import random" in imports or "from random " in case.code,
        "signal": crash == "signal",
        "sys": True,
    }
    floats = ("float64", "float32", "float16", "bfloat16", "complex64", "complex128")
    return TEMPLATES.get_template("static_repro.py.jinja").render(
        vars(setup),
        title=setup.title,
        modules=[name for name, used in modules.items() if used],
        imports=[line for line in imports if not modules.get(line.removeprefix("import "))],
        definitions=[re.sub(r"(?m)^(class .*:)\n\n", r"\1\n", text) for text in definitions],
        uses={name: f"{name}(" in case.code for name in ("make", "tensor", "parameter")},
        data=DATA,
        crash=crash,
        error_mark=error_class(setup.error),
        rtols={name: DEFAULT_RTOL[name] if rtol is None else rtol for name in floats},
        atol=setup.tolerance.atol,
        gradient=_GRADIENT,
        several=case.calls > 1,
    )


def write_data(directory: Path, data: Mapping[str, Tensor]) -> None:
    np.savez(directory / DATA, **{name: carried(tensor.array()) for name, tensor in data.items()})  # type: ignore[arg-type]


def _same_error(left: str, right: str) -> bool:
    """Paddle's messages name files, variables and sizes, all of which a smaller case changes."""
    words = [re.sub(r"\S*[/_]\S*|\[.*?\]", "", crash_cause(text)).split()[:20] for text in (left, right)]
    return words[0] == words[1]


class FunctionTrials:
    def __init__(self, worker: TrialWorker, journal: Journal, scratch: Path) -> None:
        self._worker, self._journal, self._scratch = worker, journal, scratch
        self._written: Mapping[str, Tensor] | None = None
        self.wrote_inputs = False  # in the last trial
        self.paddle = ""  # the version that runs the trials

    def _ask(self, task: str, case: FunctionCase, setup: Setup, **request: object) -> Reply:
        if self._written is not case.data:
            write_data(self._scratch, case.data)
            self._written = case.data
        (self._scratch / SCRIPT).write_text(script_text(case, setup), "utf-8")
        request["script"] = str(self._scratch / SCRIPT)
        reply = self._worker.ask(task, request, setup.env, timeout=setup.timeout)
        self.paddle = reply.fields.get("paddle", self.paddle)
        self.wrote_inputs = bool(reply.fields.get("wrote_inputs"))
        return reply

    def run(self, case: FunctionCase, setup: Setup, label: str) -> TrialOutcome:
        def trial() -> TrialOutcome:
            return _judge(self._ask("run_function", case, setup, crash=setup.kind in CRASHES), setup)

        # Every trial is run anew: the journal only counts and shows them.
        return self._journal.run("replay", str(len(self._journal.file.trials)), label, trial)

    def cut(self, hooked: FunctionCase, setup: Setup, full_graph: bool) -> FunctionCase | None:
        """Return the case that starts where ``hooked`` calls its hook, if it gets that far."""
        reply = self._ask("cut_function", hooked, setup, name="model")
        if "snapshot" not in reply.fields:
            return None
        snapshot = msgspec.convert(reply.fields["snapshot"] | {"full_graph": full_graph}, FunctionSnapshot)
        tensors = {n: ArrayTensor(array.view(DTYPES[dtype])) for n, (array, dtype) in reply.arrays.items()}
        return build_case([(snapshot, tensors)])


def _judge(reply: Reply, setup: Setup) -> TrialOutcome:
    if reply.fields.get("wrote_inputs") and not setup.may_write_inputs:
        return TrialOutcome("good", text="it writes to an argument")
    if reply.done:
        differing = reply.fields["differing"]
        # Gradients that follow from wrong outputs are another fault than gradients that are wrong alone.
        if differing and (setup.judged != "gradients" or all(_GRADIENT in name for name in differing)):
            return TrialOutcome("bad", "values")
        return TrialOutcome(
            "good", text="the outputs differ too" if differing else "both modes give the same"
        )
    kind: Kind = "hang" if reply.timed_out else "error" if reply.error else "signal"
    what = {"hang": "it runs too long", "error": error_line(reply.error), "signal": reply.death}[kind]
    if not reply.fields.get("in_static"):
        return TrialOutcome("good", text=f"the copy of the function fails in eager mode: {what}")
    if kind == setup.kind and (kind != "error" or _same_error(what, setup.error)):
        return TrialOutcome("bad", kind)
    return TrialOutcome("good", text=f"the copy of the function fails in another way: {what}")
