"""A saved model with its inputs, and how a profile runs it in the Executor and in the Predictor."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cinnbisect.agent.common import wire
from cinnbisect.agent.common.model_plan import FEEDS, PLAN, PROGRAM, Plan
from cinnbisect.agent.common.predictor_config import MIN_CALLS, Setting
from cinnbisect.formats.foreign.pir_json import PirModel, PirValue
from cinnbisect.pipeline.out_dir import OutDir, writing
from cinnbisect.probe.examination import Examination, check, search
from cinnbisect.probe.inputs import Inputs, get_inputs, write_inputs
from cinnbisect.probe.judge import PredictorJudge
from cinnbisect.probe.model_files import SavedModel, checked_copy, open_model
from cinnbisect.probe.predictor import Case, PredictorWorker, deleting, unoptimised
from cinnbisect.runner.entry_points import Entry, agent_command
from cinnbisect.runner.env import Env
from cinnbisect.runner.launch import CinnUnavailable
from cinnbisect.runner.options import Steps
from cinnbisect.runner.profiles import Profile, load_profile
from cinnbisect.runner.script import find_python
from cinnbisect.search.journal import Journal

# One call. Outside the Predictor, Paddle 3.3's fused oneDNN convolution goes wrong on its second
# call in every model tried, which would be reported in place of the fault that the user came with.
DEFAULT_STEPS: Steps = ((0, 0),)

DIRECTORY = "model"
DEVICE_KINDS = ("cpu", "gpu")  # on which a Predictor can be set up
_GPU_POOL_MEGABYTES = 100  # to start with; the pool grows as needed


@dataclass
class Probed:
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
            write_inputs(arrays, directory / "inputs.npz")
            if model.is_old:  # it runs only in the Predictor
                return directory
            (directory / PROGRAM).write_bytes(program.text)
            (directory / PLAN).write_text(json.dumps(dataclasses.asdict(plan)), "utf-8")
            with open(directory / FEEDS, "wb") as file:
                wire.send(file, {}, {n: (a, a.dtype.name) for n, a in enumerate(arrays.values())})
        return directory

    @contextlib.contextmanager
    def examined(self, env: Env, journal: Journal, devices: Sequence[str] = ()) -> Iterator[Examination]:
        """Judge the model in the Predictor, and search any fault. Its cuts last as long as the context.

        ``devices`` are that of the unoptimised Predictor and that of the other, if the user chose them.
        """
        with PredictorWorker(find_python(env.python), env.profile.env, env.timeout) as worker:
            no_cinn = worker.why_no_cinn() if env.profile.kind.is_backend else ""
            if not no_cinn:
                env.progress(f"checking the Predictor on {self.name}")
                judge = PredictorJudge(worker, self._case(env, devices, worker), env.tolerance)
                examination = check(judge, self.name)
                search(examination, journal, env.progress, _deleted_by(env.profile))
                yield examination
                return
        env.fall_back(CinnUnavailable(env.profile, no_cinn, worker.device))
        with self.examined(env, journal, devices) as examination:  # in a worker without CINN's variables
            yield examination

    def _case(self, env: Env, devices: Sequence[str], worker: PredictorWorker) -> Case:
        profile = env.profile
        for_cpu = "onednn" in " ".join([*profile.passes, *profile.delete_passes])
        reference, settings = map(_placing, devices or ["cpu" if for_cpu else worker.device] * 2)
        if profile.kind.is_backend or not settings:
            settings.append(Setting("enable_cinn" if profile.kind.is_backend else "enable_mkldnn"))
        calls = [self.inputs.arrays] * max(MIN_CALLS, *(last + 1 for _, last in env.steps))
        model = checked_copy(self.model, worker.scratch / "model")
        return Case(model, calls, [*settings, *deleting(_deleted_by(profile))], unoptimised(reference))


def stands_for_predictor(profile: Profile) -> bool:
    """Say whether a profile is about optimisations that the Predictor has, unlike ``prim`` or a plugin."""
    return bool(profile.kind.predictor_switch or profile.delete_passes)


def asks_about_executor(env: Env) -> bool:
    """A user who names a profile wants its run in the Executor checked too, and not the Predictor alone.

    ``delete_passes`` describes a Predictor, which the Executor cannot imitate.
    """
    return not env.given_profile.delete_passes if env.given_profile else env.given_base is not None


def _deleted_by(profile: Profile) -> list[str]:
    """A list of passes that leaves out some of ``onednn`` leaves them out of the Predictor too."""
    usual = load_profile("onednn").passes if profile.kind.has_passes else ()
    left_out = (name for name in usual if name not in profile.passes)
    return list(dict.fromkeys([*profile.delete_passes, *left_out]))


def _placing(device: str) -> list[Setting]:
    kind, _, number = device.partition(":")
    return [Setting("enable_use_gpu", [_GPU_POOL_MEGABYTES, int(number or 0)])] if kind == "gpu" else []


def _dtype(value: PirValue) -> str:
    return value.type.dtype if value.type else ""


def _address(value: PirValue, program: PirModel) -> list[int]:
    while value.op == "pd_op.fetch":  # its result holds no tensor, so use the value that it returns
        value = program.values[value.operands[0]]
    return [*value.route, value.index]


def open_subject(model: Path, inputs: Path | None, seed: int, shapes: Sequence[str]) -> Probed:
    """Check everything that can be checked without Paddle. Nothing is written."""
    saved = open_model(model)
    return Probed(saved, get_inputs(saved.program, inputs, seed, shapes))


def driver(directory: Path, *args: object) -> tuple[Path, list[str]]:
    """Return the script that runs the model in ``directory`` once a step, and its arguments."""
    _, script, *words = agent_command("", Entry.DRIVE_MODEL, str(directory), *args)
    return Path(script), words
