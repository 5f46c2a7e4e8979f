"""Writers that are not Python: libraries in C, C++ or Rust, and the commands that Python runs.

They are covered where Python can see which paths they will write.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..common.file_journal import VARIABLE
from ..common.frames import AGENT
from .hooks import Hooks, Sot, StandIn, tree
from .keeper import Change

AfterImport = Callable[[str, Callable[[Any], None]], None]


class Writer(NamedTuple):
    module: str
    name: str  # of a function, or as CLASS.METHOD
    paths: Callable[..., Sequence[Any]]  # takes the same arguments
    change: Change = Change.OVERWRITE  # a function that overwrites is done when it returns
    keeps_open: bool = True  # one that edits is done when it has closed the first of the paths


def _at(position: int, keyword: str = "") -> Callable[..., Sequence[Any]]:
    return lambda *args, **kwargs: args[position : position + 1] or [kwargs.get(keyword)]


def _after_file_path(*args: Any) -> list[Any]:
    return [value for name, value in zip(args, args[1:]) if isinstance(name, str) and name == "file_path"]


def _save_op(block: Any, *_: Any, type: str = "", attrs: Any = None, **__: Any) -> list[Any]:
    return [attrs.get("file_path")] if type in ("save", "save_combine") and attrs else []


def _hdf5(file: Any, name: Any, mode: str = "r", *_: Any, **__: Any) -> list[Any]:
    return [] if mode == "r" else [name]


def _lmdb(
    path: Any, size: int = 0, subdir: bool = True, readonly: bool = False, *_: Any, **__: Any
) -> list[Any]:
    files = [f"{path}/data.mdb", f"{path}/lock.mdb"] if subdir else [path, f"{path}-lock"]
    return files[1:] if readonly else files


def _sqlite(database: Any, *_: Any, **__: Any) -> list[Any]:
    from urllib.parse import unquote, urlsplit

    name = os.fsdecode(database)
    if name.startswith("file:"):
        address = urlsplit(name)
        name = "" if re.search("mode=(ro|memory)|immutable=1", address.query) else unquote(address.path)
    suffixes = () if name in ("", ":memory:") else ("", "-journal", "-wal", "-shm")
    return [os.path.realpath(name) + suffix for suffix in suffixes]


def _dbm(path: Any, flags: str = "r", *_: Any) -> list[Any]:
    return [] if flags.startswith("r") else [f"{path}{suffix}" for suffix in ("", ".db", ".dir", ".pag")]


_CORE = "paddle.base.libpaddle"
WRITERS = (
    Writer(_CORE, "save_func", _at(2)),
    Writer(_CORE, "save_combine_func", _at(2)),
    Writer(_CORE, "save_dense_tensor", _at(1)),
    Writer(_CORE, "save_selected_rows", _at(1)),
    Writer(_CORE, "serialize_pir_program", _at(1, "file_path")),
    Writer(_CORE, "convert_to_mixed_precision_bind", lambda *args, **_: args[2:4]),
    Writer("paddle._legacy_C_ops", "save", _after_file_path),
    Writer("paddle._legacy_C_ops", "save_combine", _after_file_path),
    Writer("paddle.base.framework", "Block.append_op", _save_op, Change.EDIT, keeps_open=False),
    Writer("sqlite3.dbapi2", "connect", _sqlite, Change.EDIT),
    Writer("safetensors._safetensors_rust", "serialize_file", _at(1, "filename")),
    Writer("cv2", "imwrite", _at(0, "filename")),
    Writer("torch", "save", _at(1, "f")),
    Writer("pyarrow.feather", "write_feather", _at(1, "dest")),
    Writer("pyarrow.parquet", "ParquetWriter.__init__", _at(1, "where"), Change.EDIT),
    Writer("h5py", "File.__init__", _hdf5, Change.EDIT),
    Writer("lmdb", "open", _lmdb, Change.EDIT),
    Writer("dbm.gnu", "open", _dbm, Change.EDIT),
    Writer("dbm.ndbm", "open", _dbm, Change.EDIT, keeps_open=False),
)


def install(hooks: Hooks, after_import: AfterImport) -> None:
    for module in dict.fromkeys(writer.module for writer in WRITERS):
        after_import(module, functools.partial(_wrap_writers, hooks, module))
    after_import("subprocess", functools.partial(_wrap_popen, hooks, os.environ[VARIABLE]))
    after_import(_CORE, Sot.attach)
    StandIn(os, "system", functools.partial(_around_system, hooks))


def _wrap_writers(hooks: Hooks, name: str, module: Any) -> None:
    for writer in (writer for writer in WRITERS if writer.module == name):
        around = functools.partial(_around_writer, hooks, writer)
        first, _, method = writer.name.partition(".")
        if method and hasattr(module, first):
            _wrap_method(getattr(module, first), method, around)
        elif hasattr(module, first):
            StandIn(module, first, around)


def _wrap_method(owner: type, name: str, around: Callable[..., Any]) -> None:
    real = getattr(owner, name)

    @functools.wraps(real)
    def method(*args: Any, **kwargs: Any) -> Any:
        return Sot.paused(around, functools.partial(real, *args, **kwargs), *args, **kwargs)

    setattr(owner, name, method)


def _around_writer(
    hooks: Hooks, writer: Writer, call: Callable[[], Any], /, *args: Any, **kwargs: Any
) -> Any:
    paths = [hooks.resolve(path) for path in writer.paths(*args, **kwargs) if not isinstance(path, int)]
    begun = hooks.hand_over(dict.fromkeys(paths, writer.change))
    try:
        return call()
    finally:
        if writer.change is Change.OVERWRITE:
            hooks.end(begun)
        elif begun and writer.keeps_open:
            hooks.end_when_closed(paths[0], begun)


def _around_system(hooks: Hooks, call: Callable[[], int], command: Any) -> int:
    begun = _before_command(hooks, ["sh", "-c", command], None)
    status = call()
    hooks.end([] if "&" in os.fsdecode(command).replace("&&", "") else begun)  # it may still be running
    return status


def _wrap_popen(hooks: Hooks, journal: str, subprocess: Any) -> None:
    signature = subprocess.Popen._execute_child.__code__.co_varnames
    at = {name: signature.index(name) for name in ("args", "cwd", "env", "shell")}

    def around(call: functools.partial[Any], *args: Any) -> Any:
        command, cwd, env, shell = (args[position] for position in at.values())
        words = [command] if isinstance(command, (str, bytes, os.PathLike)) else command
        if isinstance(words, (list, tuple)) and words:
            _before_command(hooks, ["sh", "-c", *words] if shell else words, cwd)
        return call.func(*args[: at["env"]], _with_agent(env, journal), *args[at["env"] + 1 :])

    _wrap_method(subprocess.Popen, "_execute_child", around)


def _with_agent(given: Any, journal: str) -> Any:
    """A script that gives a child its own ``env`` or ``PYTHONPATH`` would start a Python with no hooks."""
    env = {os.fsdecode(name): value for name, value in (os.environ if given is None else given).items()}
    boot, paths = AGENT + "boot", os.fsdecode(env.get("PYTHONPATH", "")).split(os.pathsep)
    if boot in paths and VARIABLE in env:
        return given
    return env | {VARIABLE: journal, "PYTHONPATH": os.pathsep.join(filter(None, [boot, *paths]))}


def _before_command(hooks: Hooks, command: Sequence[Any], cwd: Any) -> list[str]:
    """Trainers rotate their checkpoints with ``os.system("rm -rf ...")`` as well as with ``shutil``."""
    words, here = [os.fsdecode(word) for word in command], os.fsdecode(cwd or ".")
    is_shell = os.path.basename(words[0]) in ("sh", "bash") and words[1:2] == ["-c"] and words[2:]
    begun = []
    for program, *rest in simple_commands(words[2], here) if is_shell else [words]:
        operands = [os.path.join(here, word) for word in rest if not word.startswith("-")]
        begun += hooks.hand_over(dict(_changes_by(hooks, os.path.basename(program), operands)))
    return begun


def simple_commands(line: str, here: str) -> Iterator[list[str]]:
    """Split a shell line, with its patterns expanded. A redirection comes out as a command named ``>``."""
    import glob
    import shlex

    lexer = shlex.shlex(line.replace("\n", ";"), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words: list[str] = []
    with contextlib.suppress(ValueError):  # the shell will complain of the open quote
        for token in lexer:
            if token in (">", ">>", "&>", ">&", "<"):
                words = words[:-1] if words[-1:] in (["1"], ["2"]) else words
                target = os.path.expandvars(next(lexer, ""))
                if token != "<" and not target.isdecimal():
                    yield [">", os.path.abspath(os.path.join(here, target))]
            elif token.strip(";&|()"):
                word = os.path.expanduser(os.path.expandvars(token))
                path = os.path.abspath(os.path.join(here, word)) + "/" * word.endswith("/")
                words += [word] if not words or word.startswith("-") else sorted(glob.glob(path)) or [path]
            elif words:
                here = words[-1] if words[0] == "cd" else here
                yield words
                words = []
    if words:
        yield words


def _changes_by(hooks: Hooks, program: str, operands: list[str]) -> Iterator[tuple[str, Change]]:
    simple = {">": Change.EDIT, "tee": Change.EDIT, "touch": Change.ATTRIBUTES, "mkdir": Change.CREATE}
    if program in simple:
        yield from ((hooks.resolve(path), simple[program]) for path in operands)
    elif program in ("rm", "rmdir", "unlink"):
        for top in (hooks.resolve(path, follow=False) for path in operands):
            yield from ((top + rest, Change.UNLINK) for rest in tree(top))
    elif program in ("mv", "cp", "ln") and len(operands) > 1:
        *sources, target = operands
        change = Change.EDIT if program == "cp" else Change.UNLINK
        for source in sources:
            old = hooks.resolve(source, follow=program == "cp")
            below = [""] if program == "ln" else list(tree(old))
            if program == "mv":
                yield from ((old + rest, Change.UNLINK) for rest in below)
            # Whether the target is a directory may depend on options, or on an earlier command of the line.
            for place in (target, os.path.join(target, os.path.basename(source.rstrip("/")))):
                if new := hooks.resolve(place, follow=program == "cp"):
                    yield from ((new + rest, change) for rest in below)
