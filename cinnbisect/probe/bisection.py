"""Join the two searches of ``bisect``: that of the stages, and that of a Predictor's own passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import yaml

from cinnbisect.model.result import Result
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.probe import deployed, profile_settings, reproducer
from cinnbisect.probe.deployed import Checked
from cinnbisect.probe.examination import Examination, Examiner
from cinnbisect.probe.inputs import signature
from cinnbisect.probe.predictor import PredictorWorker
from cinnbisect.probe.script_models import check_script
from cinnbisect.probe.subject import Subject
from cinnbisect.runner.env import Env
from cinnbisect.runner.launch import CinnUnavailable
from cinnbisect.runner.profiles import Profile
from cinnbisect.runner.script import find_python
from cinnbisect.search.bisect.job import Command, bisect
from cinnbisect.search.bisect.stages import Ladder
from cinnbisect.search.bisect.summary import Bisection, Rung
from cinnbisect.search.journal import Journal


def bisect_anything(subject: Subject | None, ladder: Ladder, journal: Journal, command: Command) -> Checked:
    """``subject`` is the saved model, or None for a script, which may or may not make a Predictor."""
    env, out = ladder.env, ladder.out
    checked = _check_model(subject, env, journal, out) if subject else None
    if checked is None or not _is_final(checked, env):
        result, answer = bisect(ladder, journal, command)
        stages = Checked(result, answer.rows(result.stage), [], None)
        if checked is None:
            checked = check_script(result, out.path / ladder.rungs[0].name, ladder.python, env, journal, out)
        elif not _overrules(checked, result, env.profile):
            _add_predictor(stages, checked, out)
            return stages
        if checked is None:
            return stages
    _add_bisection(checked, env.profile, journal, out, lambda profile: command(profile, None, False))
    return checked


def _overrules(checked: Checked, stages: Result, profile: Profile) -> bool:
    """Say whether the Predictor's result replaces that of the stages, which ran in the Executor."""
    answer = checked.examinations[0].answer
    if answer.is_wrong:
        return stages.verdict in ("match", "inconclusive")
    return (
        answer.outcome == "unknown"
        and stages.verdict == "match"
        and profile_settings.stands_for_predictor(profile)
    )


def _add_predictor(stages: Checked, checked: Checked, out: OutDir) -> None:
    summary, result = checked.examinations[0].summary, stages.result
    out.remove(out.path / reproducer.SMALLEST)  # `reduce` is to take the fault that the result names
    result.details["deployed"] = checked.result.details["deployed"]
    stages.rows.append(("deployed ", "\n".join(filter(None, [summary.answer.text, summary.avoid()]))))
    if summary.answer.outcome == "agrees" and result.verdict in ("mismatch", "crash"):
        result.notices.append(
            "this fault, and the way to avoid it, are those of the profile in Paddle's Executor. "
            "The Predictor needs no change on these inputs"
        )


def _check_model(subject: Subject, env: Env, journal: Journal, out: OutDir) -> Checked:
    """Judge a saved model in the Predictor alone. If ``env`` has no profile yet, this chooses it."""
    with PredictorWorker(find_python(env.python), env.profile.env, env.timeout) as worker:
        no_cinn = worker.why_no_cinn() if env.profile.kind.is_backend else ""
        if not no_cinn:
            return _check(subject, env, worker, journal, out)
    env.fall_back(CinnUnavailable(env.profile, no_cinn, worker.device))
    return _check_model(subject, env, journal, out)  # in a worker that lacks the variables of CINN


def _check(subject: Subject, env: Env, worker: PredictorWorker, journal: Journal, out: OutDir) -> Checked:
    examiner = Examiner(env.tolerance, journal, env.progress, profile_settings.deleted_by(env.profile))
    case = profile_settings.case_of(subject, env.profile, (), env.steps, worker)
    examination = examiner.check(worker, case, subject.name)
    examiner.search(examination)
    reproducer.keep_smallest(examination, out)
    seen = deployed.assess([examination], env.profile.name, env.tolerance)
    seen.remark, seen.notices = env.remark, seen.notices + subject.inputs.notices
    result = deployed.result_of(seen, [examination], judged=True)
    rows = [("inputs", f"{signature(subject.inputs.arrays)}, {subject.inputs.origin}")]
    return Checked(result, rows + deployed.rows(examination.summary, result), [examination], seen.runs)


def _is_final(checked: Checked, env: Env) -> bool:
    """Say whether the Predictor's answer stands without climbing the stages in the Executor."""
    (examination,), profile = checked.examinations, env.profile
    if examination.summary.cause is None:
        return examination.answer.outcome == "agrees" and not profile_settings.asks_about_profile(
            env.given_profile, env.given_base
        )
    # CINN's own passes cannot be deleted. The stages can narrow such a fault to op types.
    has_passes = bool(examination.summary.cause.passes) or not profile.kind.generates_kernels
    return profile_settings.stands_for_predictor(profile) and has_passes


def _add_bisection(
    checked: Checked, profile: Profile, journal: Journal, out: OutDir, command: Callable[[str], str]
) -> None:
    """Write the profiles that the search arrived at. ``command`` makes the line that uses one."""
    result, wrong = checked.result, deployed.first_wrong(checked.examinations)
    answer = Bisection(
        [Rung(result.profile, "base", result.verdict, result.reason)], trials=journal.file.trials
    )
    if wrong is not None:
        _add_profiles(answer, wrong, profile, out, command)
    result.details["bisect"] = answer.as_json()
    rows = [
        ("trials", f"{len(answer.trials)} on the Predictor" if answer.trials else ""),
        ("last good", answer.last_good),
        ("first bad", answer.first_bad),
        ("cured", answer.avoid_profile and command(answer.avoid_profile)),
    ]
    checked.rows = [(f"{label:<9}", text) for label, text in [*checked.rows, *rows] if text]


def _add_profiles(
    answer: Bisection, wrong: Examination, profile: Profile, out: OutDir, command: Callable[[str], str]
) -> None:
    def write(stem: str, passes: Sequence[str]) -> str:
        fields = {"extends": profile.reference, "delete_passes": [*profile.delete_passes, *passes]}
        path = out.renew(f"{stem}.yaml")
        path.write_text(yaml.safe_dump(fields, sort_keys=False, allow_unicode=True), "utf-8")
        out.note_checksums(path.name)
        return str(path)

    cause = wrong.summary.cause
    assert cause is not None
    answer.passes, answer.unsure, answer.flaky = cause.passes, cause.unsure, cause.flaky
    answer.avoid = "; ".join(wrong.summary.advice)
    if cause.delete_passes:
        answer.avoid_profile = write("avoid", cause.delete_passes)
    if cause.passes:
        answer.culprit = cause.passes[-1]
        answer.first_bad = command(write("first-bad", cause.innocent))
        if answer.culprit not in cause.unsure:
            answer.last_good = command(write("last-good", [*cause.innocent, answer.culprit]))
