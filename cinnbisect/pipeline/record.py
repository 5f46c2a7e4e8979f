"""Record one run, into a directory that other machines may be recording into too."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from cinnbisect.formats import run_files
from cinnbisect.model.errors import InputError
from cinnbisect.pipeline.out_dir import OutDir, claim, locked, writing
from cinnbisect.runner.env import Env
from cinnbisect.runner.launch import Launch, Recording

# What launchers set to tell their machines, or their workers, apart.
_NODE_VARIABLES = (
    *("PADDLE_TRAINER_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"),
    *("PADDLE_RANK", "PADDLE_NODE_RANK", "NODE_RANK"),
)
_SHARED_ENTRIES = (run_files.MARKER, "processes", "tensors")


def record_one(
    env: Env, out: Path | None, force: bool, inputs: Sequence[Path], as_base: bool, node: str | None
) -> tuple[Recording, Path]:
    node = node or next((os.environ[name] for name in _NODE_VARIABLES if os.environ.get(name)), "")
    if node and not re.fullmatch(r"[\w.-]{1,64}", node):
        raise InputError(f"cannot use {node!r} as --node. Use letters, digits, dots and dashes.")
    with _share(out, node, force) if node and out else claim(out, force, inputs) as directory:
        env.out = directory.path

        def describe() -> Launch:
            if as_base:
                launch = env.launch(env.base_profile, directory.path)
            else:
                launch = env.launch(env.profile, directory.path, env.base_profile)
            launch.node, launch.budget = node, env.total_budget() * 0.9
            files = (
                launch.file(*name).name for name in (("launch", ".json"), ("log", ".txt"), ("kernels", ".cu"))
            )
            directory.own(*_SHARED_ENTRIES, *files)
            return launch

        recording = env.record(describe)
        if env.remark:
            env.progress(f"The profile is {env.profile.name}, {env.remark}\n")
        return recording, directory.path


@contextlib.contextmanager
def _share(out: Path, node: str, force: bool) -> Iterator[OutDir]:
    """Each machine writes, and with ``force`` replaces, only its own part."""
    directory = OutDir(out)
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
        # The entries are listed first: another machine declares a file before it makes it.
        names = [path.name for path in directory.entries() if not path.name.startswith(".")]
        if foreign := sorted(set(names) - directory.owned()):
            raise InputError(
                f"{out} holds {foreign[0]}, which cinnbisect did not write. Choose another --out."
            )
        with locked(out, f".cinnbisect-{node}.lock"):
            if "launch.json" in names or "report.json" in names:
                raise InputError(
                    f"{out} holds a result that is not shared between machines. Choose another --out."
                )
            earlier = out / f"launch-{node}.json"
            if earlier.exists():
                if not force:
                    raise InputError(
                        f"{out} holds an earlier recording of node {node}. Add --force to replace it."
                    )
                _remove_processes(directory, run_files.read(earlier, out, run_files.LaunchFile).processes)
                directory.remove(out / f"log-{node}.txt")
            yield directory


def _remove_processes(directory: OutDir, names: Sequence[str]) -> None:
    parent = directory.path / "processes"
    paths = [run_files.inside(parent / name, parent) for name in names]
    for name in names:  # only these are looked at, since other machines may be writing theirs
        directory.check_replaceable(parent.name, name)
    for path in paths:
        directory.remove(path)
