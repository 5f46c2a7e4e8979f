"""A model with its inputs, and the script that runs it."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cinnbisect.agent.common import wire
from cinnbisect.agent.common.model_plan import FEEDS, PLAN, PROGRAM, Plan
from cinnbisect.formats.foreign.pir_json import PirModel, PirValue
from cinnbisect.pipeline.out_dir import OutDir, writing
from cinnbisect.probe.inputs import Inputs, get_inputs, write_inputs
from cinnbisect.probe.model_files import SavedModel, open_model
from cinnbisect.runner.entry_points import Entry, agent_command
from cinnbisect.runner.options import Steps

# One call. Outside the Predictor, Paddle 3.3's fused oneDNN convolution goes wrong on its second
# call in every model tried, which would be reported in place of the fault that the user came with.
DEFAULT_STEPS: Steps = ((0, 0),)

DIRECTORY = "model"


@dataclass
class Subject:
    model: SavedModel
    inputs: Inputs

    @property
    def name(self) -> str:
        """The model's path as text that can be saved, whatever bytes it has."""
        return str(self.model.path).encode(errors="replace").decode()

    def write(self, out: OutDir, devices: Sequence[str] = ()) -> Path:
        """Write all that Paddle will read, but for the parameters, and return its directory."""
        model, program, arrays = self.model, self.model.program, self.inputs.arrays
        plan = Plan(
            origin=self.name,
            parameter_file=str(model.parameters.absolute()) if model.parameters else "",
            parameters=sorted(program.parameters),
            scratch=program.scratch,
            inputs=list(arrays),
            outputs={name: _dtype(program.values[number]) for name, number in program.outputs.items()},
            values={str(n): _address(value, program) for n, value in program.values.items() if value.type},
            ops={v.op: [*v.route, v.index] for v in program.values.values() if v.op.startswith("pd_op.")},
            devices=list(devices),
        )
        with writing(out.path):
            directory = out.own(DIRECTORY).absolute()
            directory.mkdir(exist_ok=True)
            (directory / PROGRAM).write_bytes(program.text)
            (directory / PLAN).write_text(json.dumps(dataclasses.asdict(plan)), "utf-8")
            write_inputs(arrays, directory / "inputs.npz")
            with open(directory / FEEDS, "wb") as file:
                wire.send(file, {}, {n: (a, a.dtype.name) for n, a in enumerate(arrays.values())})
        return directory


def _dtype(value: PirValue) -> str:
    return value.type.dtype if value.type else ""


def _address(value: PirValue, program: PirModel) -> list[int]:
    while value.op == "pd_op.fetch":  # its result holds no tensor, so use the value that it returns
        value = program.values[value.operands[0]]
    return [*value.route, value.index]


def open_subject(model: Path, inputs: Path | None, seed: int, shapes: Sequence[str]) -> Subject:
    """Check everything that can be checked without Paddle. Nothing is written."""
    saved = open_model(model)
    return Subject(saved, get_inputs(saved.program, inputs, seed, shapes))


def driver(directory: Path, *args: object) -> tuple[Path, list[str]]:
    """Return the script that runs the model in ``directory`` once a step, and its arguments."""
    _, script, *words = agent_command("", Entry.DRIVE_MODEL, str(directory), *args)
    return Path(script), words
