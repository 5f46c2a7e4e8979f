"""Record a saved model twice, diff the recordings, and add what only a model can tell."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec import Struct

from cinnbisect.agent.common.model_plan import DEVICE, NUMBERS
from cinnbisect.analysis.verdict import (
    Assessment,
    conclude,
)
from cinnbisect.formats.foreign.pir_json import PirModel
from cinnbisect.model.errors import InputError
from cinnbisect.model.result import Result, Tolerance
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.pipeline.run import record_and_assess
from cinnbisect.probe import predictor, tensor_table
from cinnbisect.probe.inputs import signature
from cinnbisect.probe.predictor import Answer
from cinnbisect.probe.recorded import Recorded
from cinnbisect.probe.subject import DEFAULT_STEPS, Subject, driver
from cinnbisect.probe.tensor_table import Row
from cinnbisect.report import wording
from cinnbisect.runner.env import Env
from cinnbisect.runner.launch import Progress
from cinnbisect.runner.options import Steps
from cinnbisect.runner.profiles import Profile, load_profile

_DEVICE = re.compile(r"[a-z][a-z_]{0,30}(:[0-9]{1,4})?")
_LIKE_THE_PREDICTOR = ("onednn", "cinn")  # the built-in profiles that stand for its optimisations


@dataclass
class Options:
    profile: Profile | None = None
    base: Profile | None = None
    devices: Sequence[str] = ()  # the base run's, then the other's
    steps: Steps = DEFAULT_STEPS
    tensors: list[int] = field(default_factory=list)
    predictor: bool = True
    tolerance: Tolerance = field(default_factory=Tolerance)
    python: str | None = None
    timeout: float | None = None
    budget: int | None = None

    def __post_init__(self) -> None:
        self.devices = [device.lower().replace("cuda", "gpu") for device in self.devices]
        for device in self.devices:
            if not _DEVICE.fullmatch(device):
                raise InputError(f"cannot read the device {device!r}. Write cpu, gpu or gpu:1.")
        if self.devices and self.profile is None:
            name = self.devices[1].replace(":", "")
            self.profile = load_profile("static").replace(name=name, base=None)
        base = self.base or (self.profile and self.profile.default_base())
        if any(profile and profile.eager for profile in (self.profile, base)):
            raise InputError(
                "a saved model has no eager form, so the eager profile cannot be one of the two. "
                "Choose another --profile or --base."
            )


class Details(Struct):
    """``Result.details["probe"]``"""

    model: str
    inputs: str
    inputs_origin: str
    devices: list[str] = []
    finding_ids: list[dict[str, list[int]]] = []  # in step with the findings
    after_layer: str = ""  # places a first finding whose own ops lie in no layer
    predictor: Answer | None = None
    tensors: list[Row] = []

    def rows(self) -> list[tuple[str, str]]:
        ids = self.finding_ids[0] if self.finding_ids else {}
        rows = [
            ("after", self.after_layer),
            ("ids", "; ".join(f"{part} {wording.ranges(found)}" for part, found in ids.items() if found)),
            ("inputs", f"{self.inputs}, {self.inputs_origin}"),
            ("devices", " against ".join(reversed(self.devices))),
            ("deployed", self.predictor.text if self.predictor else ""),
        ]
        return [row for row in rows if row[1]] + (tensor_table.table(self.tensors) if self.tensors else [])


def probe(subject: Subject, options: Options, out: OutDir, progress: Progress) -> tuple[Result, Details]:
    model, inputs = subject.model, subject.inputs
    directory = subject.write(out, options.devices)
    env = _env(options, directory, out, progress)
    seen = record_and_assess(env, out, options.tolerance)
    _explain_failure(seen, subject, directory)
    seen.notices += inputs.notices
    result = conclude(seen)  # for the groups alone; the Predictor is heard below
    shown = (text.encode(errors="replace").decode() for text in (str(model.path), inputs.origin))
    details = Details(next(shown), signature(inputs.arrays), next(shown), list(options.devices))
    recorded = Recorded(result, directory) if result.groups and result.verdict != "inconclusive" else None
    if recorded is not None:
        details.finding_ids = [recorded.ids_of(finding) for finding in result.findings]
        if result.findings and not result.findings[0].layer:
            details.after_layer = _last_layer_before(details.finding_ids[0]["reads"], model.program)
    if options.tensors and recorded is not None:
        details.tensors, failure = tensor_table.tensor_rows(
            options.tensors, model, recorded, env, directory, result.tolerance
        )
        seen.notices += [failure] if failure else []
    elif options.tensors:
        seen.notices.append("--tensors has nothing to show, because no call was compared")
    if options.predictor and env.other_recording is not None:
        progress("checking the Predictor")
        devices = options.devices or [result.base.device or "cpu"] * 2
        found = predictor.predict(
            env, directory, devices, recorded.step if recorded else 0, out.own("predictor.log")
        )
        details.predictor = predictor.judge(found, list(model.program.outputs), result, recorded)
        withhold_match(seen, details.predictor, env.profile)
    seen.details["probe"] = msgspec.to_builtins(details)
    return conclude(seen), details


def _env(options: Options, directory: Path, out: OutDir, progress: Progress) -> Env:
    script, args = driver(directory)
    base_env, other_env = [{DEVICE: device} for device in options.devices or ("", "")]
    env = Env(
        script,
        out.path,
        args,
        profile=options.profile,
        base=options.base,
        steps=options.steps,
        tolerance=options.tolerance,
        python=options.python,
        timeout=options.timeout,
        budget=options.budget,
        base_env=base_env,
        other_env=other_env,
        progress=progress,
    )
    if env.other_path.absolute() == directory:  # the user's profile is model.yaml
        env.other_name = "compiled"
    return env


def _last_layer_before(ids: list[int], program: PirModel) -> str:
    """Search back from some values, nearest first, for an op that lies in a layer."""
    queue, seen = deque(sorted(ids, reverse=True)), {0, *ids}
    while queue:
        value = program.values[queue.popleft()]
        if value.layer.strip("/"):
            return value.layer
        queue.extend(number for number in value.operands if number not in seen)
        seen.update(value.operands)
    return ""


def _explain_failure(result: Assessment, subject: Subject, directory: Path) -> None:
    """The driver is not the user's script, so its failures are told in terms of the model."""
    base = result.base
    if base.ending != "failed":
        return
    if not base.paddle:
        raise InputError(
            f"{base.command[0]} cannot import Paddle: {base.log_tail.strip().rpartition(chr(10))[2]}. "
            "Give --python an interpreter that has Paddle 3."
        )
    if not (directory / NUMBERS).exists():
        raise InputError(
            f"Paddle {base.paddle} crashed as it loaded {subject.model.path}, so the file is probably "
            "damaged. Export the model again."
        )
    if subject.inputs.generated:
        result.notices.append(
            "the inputs were generated, and may not suit the model. Give --shape or --inputs"
        )


def withhold_match(seen: Assessment, answer: Answer, profile: Profile) -> None:
    """The user asked about the Predictor. No group is to blame, but neither is the model sound there."""
    unsound = answer.outcome in ("differs", "crashes")
    if unsound and profile.reference in _LIKE_THE_PREDICTOR:
        seen.rule_out_match(
            f"no group makes an error under the {profile.name} profile, yet the optimised Predictor "
            f"{answer.outcome}. It runs more passes than the profile; predictor.log lists them."
        )
