"""Write a cut as a standalone script. Trials run this very script, so it is what was reduced."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from cinnbisect.model.comparison import Tolerance
from cinnbisect.model.tensor import Array, is_inexact
from cinnbisect.numerics.compare import DEFAULT_RTOL
from cinnbisect.report.wording import listed
from cinnbisect.runner.profiles import Profile
from cinnbisect.search.cuts import ProgramPart, Site
from cinnbisect.search.journal import CRASHES, TrialOutcome

SCRIPT = "repro.py"
MAX_LINES = 120  # a reproducer is to be read in an issue, on two screens
_TITLE_PASSES, _TITLE_OPS = 3, 6  # more names would not fit the one line of an issue's title


def literal(value: object) -> str:
    """Return plain data as Python, whatever text a run has put into it."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))})"
    return json.dumps(value) if isinstance(value, str) and value.isascii() else ascii(value)


TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("cinnbisect.search"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.filters["py"] = literal


@dataclass
class Reproducer:
    site: Site
    cut: ProgramPart
    profile: Profile  # with the passes that run on this program, and `prim` only if the base lacks it
    device: str
    tolerance: Tolerance
    calls: int  # how many of the site's calls, from the last
    trainable: frozenset[int]
    timeout: float
    failure: TrialOutcome = field(default_factory=lambda: TrialOutcome("bad", "values"))

    @property
    def input_names(self) -> dict[int, str]:
        names: dict[int, str] = {}
        for value in self.cut.inputs:
            letter = "w" if self._is_parameter(value) else "x"
            names[value] = f"{letter}{sum(name[0] == letter for name in names.values())}"
        return names

    @property
    def output_names(self) -> dict[int, str]:
        outputs = self.cut.outputs if self.site.gradients is None else self.cut.judged
        return {value: f"out{number}" for number, value in enumerate(outputs)}

    @property
    def judged(self) -> dict[str, str]:
        """Return the dtype of each result that is compared, by its name."""
        values = self.site.graph.values
        if self.site.gradients is None:
            return {self.output_names[value]: values[value].dtype for value in self.cut.judged}
        return {f"{name}_grad": values[value].dtype for value, name in self._trainable().items()}

    @property
    def op_names(self) -> list[str]:
        nodes = (self.site.graph.nodes[index] for index in self.cut.ops)
        return [
            re.sub(r"\W", "_", node.name.removeprefix("pd_op.")) for node in nodes if node.kind != "constant"
        ]

    @property
    def title(self) -> str:
        profile, kind = self.profile, self.failure.kind
        stages = ["prim decomposition"] if profile.prim else []
        if profile.kind.has_passes:
            stages.append(
                listed(profile.passes)
                if len(profile.passes) <= _TITLE_PASSES
                else f"{len(profile.passes)} passes"
            )
        elif profile.kind.compiles:
            stages.append(profile.replace(prim=False).describe())
        what = {"values": "Different values from", "type": "Different shape or dtype from", "hang": "Hang in"}
        ops = (
            listed(self.op_names, " + ") if len(self.op_names) <= _TITLE_OPS else f"{len(self.op_names)} ops"
        )
        ops = ops if self.site.gradients is None else f"the gradient of {ops}"
        title = f"{what.get(kind, 'Crash in')} {ops} with {' and '.join(stages) or 'no compiler'}"
        return re.sub(r"[^\w +,.:'-]", "_", title)

    @property
    def _fills_memory(self) -> bool:
        """A generated kernel may read memory that it never wrote, and a later call memory that was freed."""
        return self.calls > 1 or self.profile.kind.generates_kernels

    def _is_parameter(self, value: int) -> bool:
        return value in self.site.parameters and min(self.site.graph.values[value].shape, default=0) >= 0

    def _trainable(self) -> dict[int, str]:
        values = self.site.graph.values
        names = self.input_names.items()
        return {
            value: name
            for value, name in names
            if value in self.trainable and is_inexact(values[value].dtype)
        }

    def _feeds(self) -> dict[str, tuple[int, int]]:
        """Return, for each input of the script, the value that gives its type and the one that fills it."""
        feeds = {name: (value, value) for value, name in self.input_names.items()}
        if (gradients := self.site.gradients) is not None:
            feeds |= {f"{name}_grad": (value, gradients[value]) for value, name in self.output_names.items()}
        return feeds

    def arrays(self) -> list[dict[str, Array]]:
        """Return each call's inputs, as Paddle takes them."""
        last = self.site.calls[-1]
        return [
            {
                name: carried(call.get(value, last[value]).array())
                for name, (_, value) in self._feeds().items()
            }
            for call in self.site.calls[-self.calls :]
        ]

    def write_data(self, directory: Path) -> None:
        for number, arrays in enumerate(self.arrays()):
            np.savez_compressed(directory / f"inputs-{number}.npz", **arrays)  # type: ignore[arg-type]

    def write_script(self, directory: Path, code: list[str] | None = None, plugins: str | None = None) -> int:
        """Return its lines' count. Without ``code`` it loads a saved program. ``plugins`` is a directory."""
        values, parameters = self.site.graph.values, self.input_names
        inputs = {
            name: (
                list(values[v].shape),
                values[v].dtype,
                parameters.get(v) == name and self._is_parameter(v),
            )
            for name, (v, _) in self._feeds().items()
        }
        if code is None:
            (directory / "inputs.json").write_text(json.dumps(inputs), "utf-8")
        text = TEMPLATES.get_template("repro.py.jinja").render(
            self._compiling(plugins, saved=code is None) | self._judging(),
            title=self.title,
            code=code,
            inputs=inputs,
            arguments=list(parameters.values()),
            calls=self.calls,
            fills_memory=self._fills_memory,
            device=self.device,
            gradients=self.site.gradients is not None,
            trainable=list(self._trainable().values()),
            backward=self.site.block.startswith("backward"),
        )
        (directory / SCRIPT).write_text(text, "utf-8")
        return text.count("\n")

    def _compiling(self, plugins: str | None, saved: bool) -> dict[str, Any]:
        profile, kind = self.profile, self.failure.kind
        file, _, function = profile.compiler.rpartition(":")
        # The Executor of a CINN build would otherwise compile the reference too.
        env = profile.env | ({"FLAGS_use_cinn": "0"} if profile.cinn_backend else {})
        modules = {
            "ctypes": kind == "signal" or self._fills_memory,
            "faulthandler": kind == "hang",
            "importlib.util": file,
            "json": saved,
            "os": env or kind in CRASHES,
            "signal": kind == "signal",
            "sys": True,
        }
        return {
            "modules": [name for name, used in modules.items() if used],
            "env": env,
            "decomposes": profile.prim,
            "compiler": profile.kind.name,
            "passes": list(profile.passes),
            "plugin": {
                "directory": plugins or str(Path(file).parent),
                "file": Path(file).name,
                "function": function,
            },
        }

    def _judging(self) -> dict[str, Any]:
        rtol, failure = self.tolerance.rtol, self.failure
        return {
            "crash": failure.kind if failure.kind in CRASHES else "",
            "error_mark": failure.error_class,
            "timeout": max(round(self.timeout), 1),
            "rtols": {
                name: DEFAULT_RTOL.get(kind, 0) if rtol is None else rtol
                for name, kind in self.judged.items()
            },
            "atol": self.tolerance.atol,
            "bfloat16": "bfloat16" in self.judged.values(),
        }


def carried(array: Array) -> Array:
    return array.view(np.uint16) if array.dtype.name == "bfloat16" else array
