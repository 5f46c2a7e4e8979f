"""What to trace. The keys are PaddleAPEX's, so its files work as they are; here each is optional."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from cinnbisect.agent.common.api_options import TraceOptions
from cinnbisect.formats.yaml_file import read_mapping, suggestion
from cinnbisect.model.errors import InputError
from cinnbisect.runner.options import parse_steps

VARIABLE = "APEX_CONFIG_PATH"
_LISTS = ("target_op", "ignored_op")
_KEYS = (*_LISTS, "op_target_path", "dump_root_path", "dump_mode", "target_step", "dump_unique")
# Writing is always in the background, into one file a step; classes and collectives are not traced.
_NO_EFFECT = ("Async_dump", "remote_path", "profile_mode", "split_dump", "target_class", "distributed_op")
_MODES = {"real_data": True, "random": False, "statistics": False}


def _read(path: Path, known: tuple[str, ...]) -> dict[str, Any]:
    data = read_mapping(path)
    for key in data:
        if key not in (*known, *_NO_EFFECT):
            raise InputError(f"{path} has the unknown key {key!r}. {suggestion(key, known)}")
    return {key: value for key, value in data.items() if value not in (None, "None")}


def _patterns(path: Path, data: dict[str, Any], key: str) -> list[str]:
    names = data.get(key, [])
    names = re.split(r"[\s,，]+", names.strip()) if isinstance(names, str) else names
    if not isinstance(names, list) or not all(isinstance(name, str) and name.strip() for name in names):
        raise InputError(f"{key} in {path} must be a list of names, as in [paddle.matmul, paddle.linalg.*].")
    if key == "target_op" and data.get(key) == []:
        raise InputError(f"target_op in {path} is empty. Name some APIs, or leave it out to trace all.")
    return [name.strip() for name in names]


def _text(path: Path, data: dict[str, Any], key: str) -> str:
    if not isinstance(data[key], (str, int)) or "\0" in str(data[key]):
        raise InputError(f"{key} in {path} must be text. Put it in quotes.")
    return str(data[key]).strip()


def steps_of(value: object) -> list[list[int]]:
    """Read ``3``, ``[0, 3]`` or ``"0-2,100"``."""
    words = map(str, value) if isinstance(value, (list, tuple, range, set)) else [str(value)]
    return [list(pair) for pair in parse_steps(",".join(words))]


def _apply(path: Path, options: TraceOptions) -> None:
    data = _read(path, _KEYS)
    lists = [(path, data)]
    if "op_target_path" in data:
        named = Path(_text(path, data, "op_target_path")).expanduser()
        file = path.parent / named if (path.parent / named).exists() or not named.exists() else named
        lists.append((file, _read(file, _LISTS)))
    options.targets, options.ignored = ([n for one in lists for n in _patterns(*one, key)] for key in _LISTS)
    if "dump_root_path" in data:
        options.out = os.path.expanduser(_text(path, data, "dump_root_path"))
    if "dump_mode" in data:
        if (mode := _text(path, data, "dump_mode").lower()) not in _MODES:
            raise InputError(f"{path} has the unknown dump_mode {mode!r}. {suggestion(mode, _MODES)}")
        options.real_data = _MODES[mode]
    try:
        options.steps = steps_of(data.get("target_step", 0))
    except InputError as error:
        raise InputError(f"target_step in {path}: {error}") from error
    unique = str(data.get("dump_unique", True)).strip().lower()
    if unique not in ("true", "false", "1", "0"):
        raise InputError(f"dump_unique in {path} is {unique!r}. Write true or false.")
    options.unique = unique in ("true", "1")


def load_options(config: str | os.PathLike[str] | None) -> TraceOptions:
    """Read ``config``, or else the file in ``APEX_CONFIG_PATH``. ``out`` is empty unless that sets it."""
    options = TraceOptions("", [[0, 0]])
    if config := config or os.environ.get(VARIABLE):
        _apply(Path(config), options)
    return options
