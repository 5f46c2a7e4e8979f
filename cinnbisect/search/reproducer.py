"""A fault as a standalone script. Trials run this very script, so it is what was reduced."""

from __future__ import annotations

import json
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from cinnbisect.model import secrets
from cinnbisect.model.tensor import Tensor
from cinnbisect.report.wording import listed
from cinnbisect.search.inputs import Inputs, of_calls
from cinnbisect.search.journal import CRASHES, TrialOutcome

SCRIPT, DATA = "repro.py", "inputs.npz"
MAX_LINES = 120  # a reproducer is to be read in an issue, on two screens
_MODULES = "ctypes faulthandler importlib.util os pathlib random signal sys tempfile unittest"
_WHAT = {"values": "Different values from", "type": "Different shape or dtype from", "hang": "Hang in"}
_SIDES = {
    "executor": ("without the compiler", "with the compiler"),
    "to_static": ("in eager mode", "under to_static"),
    "predictor": ("in the unoptimised Predictor", "in the optimised Predictor"),
}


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


@dataclass(frozen=True)
class FaultCheck:
    """How a script knows the fault. Trials need none: they compare its results themselves."""

    failure: TrialOutcome = field(default_factory=lambda: TrialOutcome("bad", "values"))
    # The `rtol` and `atol` of each result, as the comparator computed them. So the script needs no rules.
    tolerances: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    bfloat16: bool = False
    timeout: float = 0


@dataclass(frozen=True)
class Spelling:
    """Some ops as Python. Their constant tensors have become arguments, so that they can be generated too."""

    code: list[str]
    constants: dict[str, Tensor]


@dataclass(frozen=True)
class Reproducer:
    template: str  # executor, to_static or predictor
    fields: Mapping[str, Any]  # of that template
    about: str  # what fails, as the end of a title
    inputs: Inputs
    env: Mapping[str, str]
    calls: int
    code: Sequence[str] = ()  # what the report shows of the script
    ops: Sequence[str] = ()
    passes: Sequence[str] = ()
    judged: Sequence[str] | None = None  # the results that must show the fault, where not any will do
    files: Mapping[str, bytes] = field(default_factory=dict)  # to put beside the script
    literals: Sequence[str] = ()  # recorded numbers and text that stand in the code
    tests_rounding: bool = False  # its trial also asks whether rounding explains a difference

    @property
    def sides(self) -> tuple[str, str]:
        return _SIDES[self.template]

    @property
    def recorded(self) -> list[str]:
        """Name what it holds of the user's data."""
        # This op holds the elements of a tensor that the script made from a list or an array.
        program = [text for name, text in self.files.items() if name.endswith(".json")]
        constants = any(b".assign_value" in text for text in (*program, *map(str.encode, self.code)))
        inputs = [name for name, x in self.inputs.items() if x.draw is None]
        return [*inputs, *self.literals, *(["the program's constants"] if constants else [])]

    def title(self, check: FaultCheck) -> str:
        return re.sub(r"[^\w +,.:'-]", "_", f"{_WHAT.get(check.failure.kind, 'Crash in')} {self.about}")

    def script(self, check: FaultCheck, test: str = "", inline: bool = True) -> str:
        """With ``test``, return a unit test of that name. Without ``inline``, it loads all of its inputs."""
        drawn = {n: x.as_python(seed) for seed, (n, x) in enumerate(self.inputs.items()) if x.draw and inline}
        hidden = secrets.hidden_in(dict(self.env))
        fields = {
            **self.fields,
            **vars(check),
            "title": self.title(check),
            "recorded": re.sub(r"[^\w ,.]", "_", listed(self.recorded)),
            "sides": self.sides,
            "calls": self.calls,
            "code": self.code,
            "passes": list(self.passes),
            "env": {name: value for name, value in self.env.items() if value == hidden[name]},
            "generated": drawn,
            "open_shapes": {
                name: [-1 if is_open else size for is_open, size in zip(axes, self.inputs[name].shape)]
                for name, axes in self.fields.get("open_axes", {}).items()
            },
            "stored": len(drawn) < len(self.inputs),
            "reads_files": self.files or len(drawn) < len(self.inputs),
            "crash": check.failure.kind if check.failure.kind in CRASHES else "",
            "error_mark": check.failure.error_class,
            "timeout": max(round(check.timeout), 1),
            "test": test,
        }
        template = TEMPLATES.get_template(f"{self.template}.py.jinja")
        draft = template.render(fields, modules=[])
        used = [name for name in _MODULES.split() if re.search(rf"(?<![\w.]){name}\.\w", draft)]
        return template.render(fields, modules=used)

    def write(self, directory: Path, check: FaultCheck) -> int:
        """Return the script's count of lines. If the lines that generate inputs make it too long, they go."""
        inline = self.script(check).count("\n") <= MAX_LINES
        text = self.script(check, inline=inline)
        for name, content in {**self.files, SCRIPT: text.encode()}.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)
        stored = {
            n: x.array(seed) for seed, (n, x) in enumerate(self.inputs.items()) if not (x.draw and inline)
        }
        if stored:
            with zipfile.ZipFile(directory / DATA, "w") as archive:  # `savez` refuses an input named "file"
                for name, array in stored.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array)
        return text.count("\n")


def of_ops(
    template: str,
    fields: Mapping[str, Any],
    declared: Mapping[str, Sequence[int]],
    calls: Sequence[Mapping[str, Tensor]],
    spelling: Spelling | None,
    **rest: Any,
) -> Reproducer:
    """Make the reproducer of a cut. ``declared`` has each input's shape, with -1 for a size that is open.

    Without a ``spelling`` it loads a saved program, whose other sizes cannot change.
    """
    constants = spelling.constants if spelling else {}
    parameters = [*fields["parameters"], *constants]
    own = {
        "fed": [name for name in declared if name not in parameters],
        "parameters": parameters,
        "open_axes": {name: [size < 0 for size in shape] for name, shape in declared.items() if -1 in shape},
    }
    inputs = of_calls([{**call, **constants} for call in calls], None if spelling else declared)
    code = spelling.code if spelling else ()
    return Reproducer(template, {**fields, **own}, inputs=inputs, calls=len(calls), code=code, **rest)
