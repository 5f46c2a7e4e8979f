"""The job of ``probe``: check a saved model in the Executor, where kernels can be seen, and in the Predictor.

The Predictor is what gets deployed, so it has the last word on the verdict.
"""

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
from cinnbisect.model.comparison import Tolerance
from cinnbisect.model.errors import InputError
from cinnbisect.model.result import Result
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.pipeline.run import record_and_assess
from cinnbisect.probe import deployed, reproducer, tensor_table
from cinnbisect.probe.deployed import Checked, Rows
from cinnbisect.probe.examination import Examination, Examiner
from cinnbisect.probe.inputs import signature
from cinnbisect.probe.judge import Answer
from cinnbisect.probe.pass_search import Cause
from cinnbisect.probe.predictor import Prediction, PredictorWorker
from cinnbisect.probe.profile_settings import (
    DEVICE_KINDS,
    asks_about_profile,
    case_of,
    deleted_by,
    stands_for_predictor,
)
from cinnbisect.probe.recorded import Recorded
from cinnbisect.probe.same_fault import relate
from cinnbisect.probe.subject import DEFAULT_STEPS, Subject, driver
from cinnbisect.probe.tensor_table import Row
from cinnbisect.report import wording
from cinnbisect.runner.env import Env
from cinnbisect.runner.launch import Progress
from cinnbisect.runner.options import Steps
from cinnbisect.runner.profiles import Profile, load_profile
from cinnbisect.runner.script import find_python
from cinnbisect.search.journal import Journal

_DEVICE = re.compile(r"[a-z][a-z_]{0,30}(:[0-9]{1,4})?")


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
    finding_ids: list[dict[str, list[int]]] = []  # one for each finding
    after_layer: str = ""  # the nearest layer before a first finding whose own ops lie in none
    predictor: Answer | None = None
    tensors: list[Row] = []

    def rows(self, predictor: Rows) -> Rows:
        ids = self.finding_ids[0] if self.finding_ids else {}
        rows = [
            ("after", self.after_layer),
            ("ids", "; ".join(f"{part} {wording.ranges(found)}" for part, found in ids.items() if found)),
            ("inputs", f"{self.inputs}, {self.inputs_origin}"),
            ("devices", " against ".join(reversed(self.devices))),
            *predictor,
        ]
        return [row for row in rows if row[1]] + (tensor_table.table(self.tensors) if self.tensors else [])


def probe(subject: Subject, options: Options, out: OutDir, progress: Progress) -> Checked:
    model, inputs = subject.model, subject.inputs
    directory = subject.write(out, options.devices)
    env = _env(options, directory, out, progress)
    seen = record_and_assess(env, out, options.tolerance)
    _explain_failure(seen, subject, directory)
    in_executor, notices = conclude(seen), list(inputs.notices)
    origin = inputs.origin.encode(errors="replace").decode()
    details = Details(subject.name, signature(inputs.arrays), origin, list(options.devices))
    compared = in_executor.groups and in_executor.verdict != "inconclusive"
    recorded = Recorded(in_executor, directory) if compared else None
    if recorded is not None:
        details.finding_ids = [recorded.ids_of(finding) for finding in in_executor.findings]
    if options.tensors and recorded is not None:
        details.tensors, failure = tensor_table.tensor_rows(
            options.tensors, model, recorded, env, directory, in_executor.tolerance
        )
        notices += [failure] if failure else []
    elif options.tensors:
        notices.append("--tensors has nothing to show, because no call was compared")
    examinations, judged = [], False
    if any(device.partition(":")[0] not in DEVICE_KINDS for device in options.devices):
        notices.append(f"the Predictor is checked only on {' and '.join(DEVICE_KINDS)}")
    elif options.predictor:
        with PredictorWorker(find_python(env.python), env.profile.env, env.timeout) as worker:
            examinations = [_examine(subject, env, options.devices, worker, out)]
            seen, judged = _hear_predictor(examinations[0], seen, recorded, env.profile, options, details)
            reproducer.keep_smallest(examinations[0] if judged else None, out)
    if seen.findings and details.finding_ids and not seen.findings[0].layer:
        details.after_layer = _last_layer_before(details.finding_ids[0]["reads"], model.program)
    seen.notices += notices
    seen.details["probe"] = msgspec.to_builtins(details)
    result = deployed.result_of(seen, examinations, judged)
    rows = details.rows([row for each in examinations for row in deployed.rows(each.summary, result)])
    return Checked(result, rows, examinations, None if seen.base.path else seen.runs)


def _examine(
    subject: Subject, env: Env, devices: Sequence[str], worker: PredictorWorker, out: OutDir
) -> Examination:
    examiner = Examiner(env.tolerance, Journal(env.progress), env.progress, deleted_by(env.profile))
    case = case_of(subject, env.profile, devices, env.steps, worker)
    examination = examiner.check(worker, case, subject.name)
    out.own("predictor.log").write_text(examination.found.log if examination.found else "", "utf-8")
    examiner.search(examination)
    return examination


def _hear_predictor(
    examination: Examination,
    seen: Assessment,
    recorded: Recorded | None,
    profile: Profile,
    options: Options,
    details: Details,
) -> tuple[Assessment, bool]:
    """Return the assessment that stands, and whether its fault is the Predictor's."""
    summary, in_executor = examination.summary, conclude(seen)
    related = relate(summary.answer, examination.found or Prediction([]), in_executor, recorded)
    asked = asks_about_profile(options.profile, options.base)
    if predictor_decides(related, summary.cause, in_executor, profile, asked):
        details.predictor = msgspec.structs.replace(related, text=summary.answer.text)
        details.finding_ids = [summary.place.parts] if summary.place and related.outcome == "differs" else []
        own = deployed.assess([examination], seen.other.profile, seen.tolerance)
        own.remark = seen.remark
        own.notices += _set_aside(in_executor, related, options.profile is None)
        return own, related.is_wrong
    details.predictor = summary.answer = related
    seen.notices += examination.notices
    if related.outcome == "unknown" and stands_for_predictor(profile):
        seen.rule_out_match(related.text)
    same = related.is_wrong and bool(related.shows_finding)
    if same and seen.findings and summary.advice:
        seen.findings[0].workaround = summary.avoid()
    return seen, same


def predictor_decides(
    answer: Answer, cause: Cause | None, in_executor: Result, profile: Profile, asked: bool
) -> bool:
    """Say whether the Predictor's result replaces the Executor's. ``asked`` is ``asks_about_profile``."""
    if answer.is_wrong:
        if in_executor.verdict in ("match", "inconclusive"):
            return True
        # Where the Executor has the very same fault, its finding says more: it has a proof in float64.
        explained = answer.shows_finding and cause is not None and set(cause.passes) <= set(profile.passes)
        return stands_for_predictor(profile) and not explained
    if answer.outcome == "unknown" or asked or in_executor.verdict == "match":
        return False
    # A finding that an argmax hides on these inputs may be in the Predictor too, and show on others.
    is_hidden = bool(in_executor.findings) and answer.shows_finding is None
    return not is_hidden or bool(profile.delete_passes)


def _set_aside(in_executor: Result, answer: Answer, chosen: bool) -> list[str]:
    """Mention a fault of the Executor that is not the Predictor's. ``chosen``: no profile was given."""
    if in_executor.verdict not in ("mismatch", "crash") or answer.shows_finding:
        return []
    what = f"gets {wording.op_chain(in_executor.findings[0].ops)} wrong" if in_executor.findings else "fails"
    text = f"with the profile's passes, Paddle's Executor {what}, but that is not what the Predictor does"
    hint = f". To see that fault, give --profile {in_executor.profile}"
    return [text + hint if chosen and not answer.is_wrong else text]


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
    env.watches = False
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
    """The script that failed is our own, which loads the model, so say what that means for the model."""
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
