"""Run commands on a Paddle whose CINN is the fake in ``fake_cinn/``."""

import json
import tarfile

from support import ACCURACY, TESTS

SCRIPTS = TESTS / "agent" / "scripts"


def fake_cinn(*faults, **variables):
    """Return the variables for a command. Each fault holds the fields of ``fake_faults.Fault``."""
    env = {"PYTHONPATH": TESTS / "fake_cinn", "FAKE_CINN_FAULTS": json.dumps(faults), **variables}
    return {name: str(value) for name, value in env.items()}


def unpack_recorded(model, directory):
    """Return a model's script, and the healthy run that real CINN made of it."""
    with tarfile.open(ACCURACY / "cinn" / f"{model}.tar.xz") as archive:
        for member in archive:
            name = member.name.removeprefix("./")
            if not member.isdir() and name.startswith((f"{model}.py", "healthy/processes/")):
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                (directory / name).write_bytes(archive.extractfile(member).read())
    return directory / f"{model}.py", directory / "healthy"


def planted(log):
    """Return the phase of each kernel that got a fault in the first launch, by the kernel's name."""
    compilations = [json.loads(line) for line in log.read_text().splitlines()[:2]]
    return {name: entry["phase"] for entry in compilations for name in entry["faulty"]}
