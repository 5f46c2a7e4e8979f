"""Keep what is needed to check each Paddle Inference Predictor that a script makes.

The Predictor applies its passes in C++, where nothing can be hooked, and a second Predictor in the same
process would share oneDNN's caches with it. So this only saves its model, its settings, and what each call
was given and gave. The command then compares those with Predictors of its own.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import io
import json
import os
import shutil
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle
from paddle import inference

from ..common import predictor_config as files
from ..common import wire
from ..common.error_text import error_line
from ..common.frames import is_the_users, source_at
from ..common.predictor_config import CINN_FLAG, HARMLESS, MIN_CALLS, REPEATED, Facts, Setting, encoded
from ..common.sealed import write_atomically, write_sealed
from ..pir import ir
from ..pir.patching import wrap
from ..recording import environment
from ..recording.recorder import Recorder

Arrays = dict[str, Any]  # by name
# A script that has made the calls which --steps names may go on to another model. It gets this long for that.
PATIENCE_SECONDS = 60

_SETTERS = ("enable_", "disable_", "set_", "switch_", "exp_", "delete_pass", "use_optimized_model")
_VARIABLES = ("FLAGS_", "NVIDIA_TF32_OVERRIDE")  # those that change what a Predictor computes
_NOT_SEEN = "its creation was not seen. Make it with paddle.inference.create_predictor"
_NO_ROOM = "the disk budget is used up. Raise --budget"


def users_line() -> dict[str, Any]:
    frames = [frame for frame in traceback.extract_stack() if is_the_users(frame.filename)]
    return source_at(frames[-1].filename, frames[-1].lineno or 0) if frames else {}


def _packed(arrays: Arrays) -> bytes:
    buffer = io.BytesIO()
    wire.send(buffer, {"names": list(arrays)}, dict(enumerate(map(wire.with_dtype, arrays.values()))))
    return buffer.getvalue()


class ModelFolder:
    """One folder of the run: a copy of a model, since the script may replace its files, and its calls."""

    def __init__(self, owner: Predictors, facts: Facts, paths: dict[str, str]) -> None:
        self.facts, self.pid, self._owner = facts, os.getpid(), owner
        # The name sorts in the order of creation, over all processes.
        self.directory = Path(owner.settings.run, files.PREDICTORS, f"{time.time_ns()}.{self.pid}")
        self.directory.mkdir(parents=True)
        self._endings: set[bytes] = set()  # a digest of each call that has files
        self._running: dict[int, bytes] = {}  # the inputs of the calls that have not ended
        has_room = self._take_room(sum(map(os.path.getsize, paths.values())))
        self.copies = {n: str(shutil.copyfile(p, self.directory / n)) for n, p in paths.items() if has_room}
        self.save()
        owner.status.update(has_predictor=True, environment=environment.for_replay())

    def save(self) -> None:
        write_sealed(self.directory / files.FACTS, dataclasses.asdict(self.facts))

    def _take_room(self, size: int) -> bool:
        if size > self._owner.room:
            self.facts.why_not_kept = _NO_ROOM
            return False
        self._owner.room -= size
        return True

    def begin(self, inputs: Arrays | None) -> int:
        """Count a call, and return its number. Its inputs are written first, since it may crash."""
        call = self.facts.calls
        self.facts.calls += 1
        if inputs is not None and self.copies and self._take_room(len(data := _packed(inputs))):
            write_atomically(self.directory / files.INPUTS.format(call), data)
            self._running[call] = data
        self.save()
        return call

    def end(self, call: int, outputs: Arrays | None, error: str = "") -> None:
        if error:
            self.facts.raised.setdefault(error, []).append(call)
            self.facts.raised_at = self.facts.raised_at or users_line()
        inputs = self._running.pop(call, None)
        if inputs is not None and (error or outputs is not None):
            data = error.encode() if outputs is None else _packed(outputs)
            digest = hashlib.sha256(inputs + data).digest()
            if digest in self._endings and call >= MIN_CALLS:
                (self.directory / files.INPUTS.format(call)).unlink()
                self._owner.room += len(inputs)
                self.facts.repeats += 1
            elif error or self._take_room(len(data)):
                self._endings.add(digest)
                if not error:
                    write_atomically(self.directory / files.OUTPUTS.format(call), data)
        self.save()


class Predictors:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self.settings, self.status = recorder, recorder.settings, recorder.status
        self.room = self.settings.budget  # in bytes
        self.on_call: Callable[[str, Arrays], None] = lambda *_: None  # gets a model's path and the inputs
        self._calls_made: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()  # by Config
        self._kept: weakref.WeakKeyDictionary[Any, ModelFolder] = weakref.WeakKeyDictionary()  # by Predictor
        self._by_key: dict[str, ModelFolder] = {}
        self._flags: dict[str, str] = {}  # those that the script has set by `paddle.set_flags`
        self._deadline = self._last_in_range = float("inf")  # times, to stop a server that never ends
        self._lock = threading.RLock()  # a server calls the clones of one Predictor from several threads

    def install(self) -> None:
        for method in [name for name in vars(inference.Config) if name.startswith(_SETTERS)]:
            wrap(inference.Config, method, functools.partial(self._set, method))
        wrap(inference.Config, "__init__", self._new_config)
        wrap(paddle, "set_flags", self._set_flags)
        for module in (inference, ir.core):
            wrap(module, "create_predictor", self._create)
        wrap(inference.PredictorPool, "__init__", self._new_pool)
        wrap(inference.PredictorPool, "retrieve", self._copy)
        wrap(inference.Predictor, "clone", self._copy)
        wrap(inference.Predictor, "run", self._run)

    def _set(self, method: str, original: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(config, *args, **kwargs)
        if method not in HARMLESS:
            self._calls_made.setdefault(config, []).append(_setting(method, args, kwargs))
        return result

    def _new_config(self, original: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        original(config, *args, **kwargs)
        if args and isinstance(args[0], inference.Config):
            self._calls_made[config] = list(self._calls_made.get(args[0], ()))

    def _set_flags(self, original: Any, flags: Any) -> None:
        original(flags)
        self._flags.update({name: str(value) for name, value in flags.items()})

    def _create(self, original: Any, config: Any) -> Any:
        return self._make(config, lambda: original(config))

    def _new_pool(self, original: Any, pool: Any, config: Any, *args: Any) -> None:
        self._make(config, lambda: original(pool, config, *args) or pool)

    def _make(self, config: Any, create: Callable[[], Any]) -> Any:
        for name in self.settings.delete_passes:
            config.delete_pass(name)
        for setting in json.loads(os.environ.get(files.MORE_SETTINGS, "[]")):
            Setting(**setting).apply(config)
        with self._lock, self.status.own_work():
            kept = self._describe(config)  # before Paddle starts on the model, which may crash
        with self.status.doing("creating a Predictor"):
            made = create()
        with self._lock, self.status.own_work():
            self._kept[made], kept.facts.created = kept, True
            kept.save()
        return made

    def _copy(self, original: Any, owner: Any, *args: Any) -> Any:
        predictor = original(owner, *args)
        if owner in self._kept:
            self._kept[predictor] = self._kept[owner]
        return predictor

    def flags(self) -> dict[str, str]:
        given = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
        flags = {name: value for name, value in {**given, **self._flags}.items() if name != CINN_FLAG}
        # Only a build with CINN has this flag, and it may be on there although nobody set it.
        uses_cinn = environment.describe()["flags"].get(CINN_FLAG) == "True"
        return {**flags, CINN_FLAG: "1"} if uses_cinn else flags

    def _describe(self, config: Any) -> ModelFolder:
        calls = self._calls_made.get(config, [])
        facts = Facts(
            "" if config.model_from_memory() else config.prog_file() or config.model_dir(),
            users_line(),
            settings=[call for call in calls if isinstance(call, Setting)],
            not_repeated=[call for call in calls if isinstance(call, str)],
            flags=self.flags(),
            onednn=config.mkldnn_enabled() and not config.use_gpu(),
        )
        program = files.PROGRAM if facts.model.endswith(".json") else files.OLD_PROGRAM  # as Paddle decides
        paths = {program: facts.model, files.PARAMETERS: config.params_file()}
        paths = {name: path for name, path in paths.items() if os.path.isfile(path)}
        if program not in paths:
            paths, facts.why_not_kept = {}, "only files can be checked. Load it from a .json or a .pdmodel"
        # A script may make the same Predictor anew for each request. Those count as one.
        times = [(os.path.abspath(path), os.stat(path).st_mtime_ns) for path in paths.values()]
        key = repr([os.getpid(), facts, times])
        if key not in self._by_key:
            self._by_key[key] = ModelFolder(self, facts, paths)
        return self._by_key[key]

    def _kept_of(self, predictor: Any) -> ModelFolder:
        kept = self._kept.get(predictor)
        if kept is None:  # its calls still count, so that the verdict is no match
            facts = Facts("", users_line(), created=True, why_not_kept=_NOT_SEEN)
            kept = self._kept[predictor] = ModelFolder(self, facts, {})
        elif kept.pid != os.getpid():  # a forked worker must not write over the calls that others keep
            facts = dataclasses.replace(kept.facts, calls=0, repeats=0, not_asked=0, raised={}, raised_at={})
            kept = self._kept[predictor] = ModelFolder(self, facts, kept.copies)
        return kept

    def _run(self, original: Any, predictor: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = args[0] if args else kwargs.get("inputs")
        with self._lock, self.status.own_work():
            kept = self._kept_of(predictor)
            asked, is_over = self._progress(kept.facts.calls)
        # A script that also compiles programs is stopped by its steps.
        if is_over and not self._recorder.has_joined and os.getpid() == self.status.pid:
            self._recorder.stop()
        with self._lock, self.status.own_work():
            inputs = (
                _read(predictor.get_input_names(), tensors, predictor.get_input_handle) if asked else None
            )
            kept.facts.not_asked += not asked
            kept.facts.handles = tensors is None
            call = kept.begin(inputs)
            if inputs is not None:
                self.on_call(kept.facts.model, inputs)
        try:
            with self.status.doing("running a Predictor"):
                results = original(predictor, *args, **kwargs)
        except Exception as error:  # the script may catch it, or a thread swallow it
            with self._lock, self.status.own_work():
                kept.end(call, None, error_line(f"{type(error).__name__}: {error}").rstrip("."))
            raise
        if inputs is not None:
            outputs = _read(predictor.get_output_names(), results, predictor.get_output_handle)
            with self._lock, self.status.own_work():
                kept.end(call, outputs)
        return results

    def _progress(self, call: int) -> tuple[bool, bool]:
        """Say whether a Predictor's call is to be checked, and whether the script has run for long enough."""
        settings, now = self.settings, time.monotonic()
        if call <= settings.last_step:  # each model gets the whole watch, however long it took to load
            self._deadline = now + settings.watch_seconds
        in_time = now <= self._deadline
        if in_time and call <= settings.last_step + settings.watch_steps:
            self._last_in_range = now
            return settings.records(call) or call > settings.last_step, False
        return not settings.bounded, not in_time or now - self._last_in_range > PATIENCE_SECONDS


def _setting(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Setting | str:
    """Return only the method's name for a call that cannot be repeated."""
    try:
        setting = Setting(method, encoded(args), {name: encoded(value) for name, value in kwargs.items()})
    except TypeError:
        return method
    return setting if method in REPEATED else method


def _read(names: list[str], tensors: Any, handle_of: Any) -> Arrays | None:
    """Reading an input's handle gives what the Predictor will read, however the script put it there."""
    try:
        if not isinstance(tensors, (list, tuple)):
            return {name: handle_of(name).copy_to_cpu() for name in names}
        return {name: tensor.numpy() for name, tensor in zip(names, tensors)}
    except Exception:  # an input that was never set, say; Paddle is about to tell the script so itself
        return None
