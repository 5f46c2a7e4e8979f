"""``doctor``: test the tool on this machine. Each answer comes from a run, never from a version number."""

from __future__ import annotations

import getpass
import json
import platform
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from cinnbisect import __version__
from cinnbisect.agent import selftest
from cinnbisect.jobs.request import Request
from cinnbisect.jobs.run import run
from cinnbisect.model import secrets
from cinnbisect.model.errors import InputError
from cinnbisect.model.result import Result
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.report import wording
from cinnbisect.runner.entry_points import Entry, agent_command
from cinnbisect.runner.environment import environment
from cinnbisect.runner.launch import Progress, profile_without_cinn
from cinnbisect.runner.processes import ProcessTree
from cinnbisect.runner.profiles import Profile, load_profile

FILE = "doctor.json"
_SELFTEST = Path(selftest.__file__).parent
_HEALTHY = ("dropout", "amp", "dynamic", "ranks")  # the arguments of the selftest's script


class Build(Struct):
    paddle: str
    commit: str
    python: str  # its version
    device: str
    cuda: str
    cards: list[str]
    unsupported: str
    no_cinn: str

    @property
    def profile(self) -> Profile:
        return load_profile(profile_without_cinn(self.device) if self.no_cinn else "cinn")


class SelfTest(Struct, omit_defaults=True):
    name: str
    outcome: Literal["ok", "FAILED", "skipped"]
    text: str
    notices: list[str] = []
    log: str = ""  # the last lines of a launch that failed


def describe_build(python: str) -> Build:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "build.json")
        command = agent_command(python, Entry.DESCRIBE, str(path))
        env = environment(load_profile("cinn").env, cinn_backend=True)
        with ProcessTree(command, env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as tree:
            output = tree.root.communicate()[0].decode(errors="replace").strip().splitlines()
        if not path.exists():
            cause = output[-1] if output else "it crashed"
            raise InputError(f"{python} cannot import Paddle ({cause}). Install it there, or give --python.")
        build = msgspec.json.decode(path.read_bytes(), type=Build)
    if build.unsupported:
        raise InputError(build.unsupported)
    return build


def examine(python: str, build: Build, out: OutDir, progress: Progress) -> Iterator[SelfTest]:
    """Yield each check as it ends. ``FILE`` holds all so far, in case the next one hangs the machine."""
    checks: list[SelfTest] = []
    for name in (*_HEALTHY, "planted"):
        if name == "ranks" and len(build.cards) < 2:
            checks.append(SelfTest(name, "skipped", "it needs two cards"))
        else:
            checks.append(check(name, python, build.profile, out, progress))
        report = {"cinnbisect": __version__, "system": platform.platform(), "build": build, "checks": checks}
        text = json.dumps(anonymous(msgspec.to_builtins(report)), indent=2, ensure_ascii=False)
        out.own(FILE).write_text(text + "\n", "utf-8")
        yield checks[-1]


def check(name: str, python: str, profile: Profile, out: OutDir, progress: Progress) -> SelfTest:
    """Give one case of the selftest to ``run``, as a user would. Its runs are kept only if it fails."""
    request = Request(_SELFTEST / "model.py", [name], profile.reference, python=python, out=out.own(name))
    try:
        with tempfile.TemporaryDirectory() as scratch:
            if name == "planted":
                request = request.replace(profile=_faulty_profile(profile, Path(scratch)))
            result = run(request, lambda text: progress(f"{name}: {text.rstrip()}"))
    except InputError as error:
        return SelfTest(name, "FAILED", str(error))
    passed, text = (_judge_planted if name == "planted" else _judge_healthy)(result, profile)
    if passed:
        out.remove(out.path / name)
    log = result.base.log_tail or result.other.log_tail
    return SelfTest(name, "ok" if passed else "FAILED", text, result.notices, log)


def _faulty_profile(profile: Profile, directory: Path) -> str:
    compiler = f"{_SELFTEST / 'fault.py'}:{'plant_then_cinn' if profile.runs_cinn else 'plant'}"
    fields = {"compiler": compiler, "cinn_backend": profile.cinn_backend, "env": profile.env}
    (directory / "planted.yaml").write_text(json.dumps(fields, ensure_ascii=False), "utf-8")
    return str(directory / "planted.yaml")


def _judge_healthy(result: Result, profile: Profile) -> tuple[bool, str]:
    """Under CINN, a match shows little unless there were kernels, and their bodies were known."""
    kernels = [group for group in result.groups if any("jit_kernel" in name for name in group.kernels)]
    named = sum(bool(group.members) for group in kernels)
    if result.verdict != "match" or not profile.runs_cinn:
        return result.verdict == "match", _summary(result)
    made = f"CINN made {wording.plural(len(kernels), 'kernel')}, and its dump describes {named}"
    return 0 < named == len(kernels), f"{_summary(result)}; {made}"


def _judge_planted(result: Result, profile: Profile) -> tuple[bool, str]:
    if not result.findings:
        return False, _summary(result)
    first = result.findings[0]
    found = first.confirmed and "pd_op.tanh" in first.ops and bool(first.cured)
    advised = first.workaround.endswith("tanh' (tried: the runs then match)") or not profile.runs_cinn
    parts = [_summary(result), "the cure works" if first.cured else "no cure works", first.workaround]
    return found and advised, "; ".join(filter(None, parts))


def _summary(result: Result) -> str:
    if result.findings:
        return f"{result.verdict} in group {wording.finding_line(result.findings[0], result)}"
    coverage = f"{result.coverage.checked} of {result.coverage.groups} groups checked"
    return f"{result.verdict}: {result.reason or coverage}"


def _without_directories(path: re.Match[str]) -> str:
    """The name of a source file says where Paddle failed. Any other name may be the user's."""
    name = path[0].rpartition("/")[2]
    return f".../{name}" if re.fullmatch(r"\w+\.(py|cc|cu|h|so)\W*", name) else "..."


def anonymous(data: object) -> object:
    """The selftest reads none of the user's data, but an error may name their directories and machines."""
    if isinstance(data, dict):
        return {key: anonymous(value) for key, value in data.items()}
    if isinstance(data, list):
        return [anonymous(item) for item in data]
    if not isinstance(data, str):
        return data
    text = secrets.hide(data)
    for place in (Path.cwd(), Path.home()):  # these may hold spaces, at which the pattern below stops
        text = text.replace(f"{place}/", "/") if place.name else text
    text = re.sub(r"(?<![\w.])[~.]*/[^\s'\":;,]+", _without_directories, text)
    text = re.sub(r"(?<![\w.-])\d{1,3}(\.\d{1,3}){3}(?![\w.-])", "ADDRESS", text)
    for name in filter(None, (platform.node(), platform.node().partition(".")[0], getpass.getuser())):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "NAME", text)
    return text
