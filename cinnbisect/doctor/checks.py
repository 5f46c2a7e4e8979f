"""The doctor's questions. Each answer comes from running something, never from a version number."""

from __future__ import annotations

import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import msgspec

from cinnbisect.agent import selftest
from cinnbisect.model.comparison import Tolerance
from cinnbisect.model.errors import InputError
from cinnbisect.model.result import Result
from cinnbisect.pipeline.diff import compare_directories
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.pipeline.run import record_and_diff
from cinnbisect.report import wording
from cinnbisect.runner.entry_points import Entry, agent_command
from cinnbisect.runner.env import Env
from cinnbisect.runner.environment import environment
from cinnbisect.runner.launch import profile_without_cinn, record
from cinnbisect.runner.processes import ProcessTree
from cinnbisect.runner.profiles import Profile, load_profile

SELFTEST = Path(selftest.__file__).parent


class Build(msgspec.Struct):
    paddle: str
    device: str
    unsupported: str
    no_cinn: str


@dataclass
class Diagnosis:
    name: str
    passed: bool
    text: str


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
        return msgspec.json.decode(path.read_bytes(), type=Build)


def profile_for(build: Build) -> Profile:
    return load_profile(profile_without_cinn(build.device) if build.no_cinn else "cinn")


def try_capture(python: str, profile: Profile, out: OutDir) -> list[Diagnosis]:
    """A healthy model must match, and a planted fault must be found."""
    env = Env(SELFTEST / "model.py", out.path, profile=profile, python=python)
    healthy = record_and_diff(env, out, Tolerance())
    outcomes = [Diagnosis("healthy", healthy.verdict == "match", _summary(healthy))]
    if healthy.verdict == "inconclusive":
        return outcomes
    if profile.cinn_backend:
        outcomes.append(_kernels_named(healthy))
    function = "plant_then_cinn" if profile.cinn_backend else "plant"
    faulty = profile.replace(name="planted", compiler=f"{SELFTEST / 'fault.py'}:{function}")
    record(env.launch(faulty, out.own("planted")))
    result = compare_directories(env.base_path, out.path / "planted", Tolerance(), python)
    found = any(finding.confirmed and "pd_op.tanh" in finding.ops for finding in result.findings[:1])
    return [*outcomes, Diagnosis("planted", found and result.verdict == "mismatch", _summary(result))]


def _summary(result: Result) -> str:
    if result.findings:
        return f"{result.verdict} in group {wording.finding_line(result.findings[0], result)}"
    coverage = f"{result.coverage.checked} of {result.coverage.groups} groups checked"
    return f"{result.verdict}: {result.reason or coverage}"


def _kernels_named(result: Result) -> Diagnosis:
    kernels = [group for group in result.groups if any("jit_kernel" in name for name in group.kernels)]
    named = sum(bool(group.members) for group in kernels)
    text = f"CINN made {wording.plural(len(kernels), 'kernel')}, and its dump names the members of {named}"
    return Diagnosis("kernels", bool(kernels), "; ".join([text, *result.notices]))
