"""Trace from inside a training script."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cinnbisect.agent.common.settings import current_rank
from cinnbisect.agent.common.status import Refusal
from cinnbisect.formats import api_trace
from cinnbisect.model.errors import InputError
from cinnbisect.ops.tracing import load_options, steps_of
from cinnbisect.pipeline.out_dir import writing

_DEFAULT_OUT = "dump_info"


class Tracer:
    """Record the Paddle API calls between ``start()`` and ``stop()``, for ``cinnbisect ops replay``.

    Each such pair, or each ``with`` block, is one step, and steps count from 0. Paddle is patched
    only during the chosen steps, in which ``to_static`` functions run eagerly.

    ``config`` is a YAML file, by default the one that ``APEX_CONFIG_PATH`` names. The other arguments
    replace its keys: ``out`` (default ``dump_info``), ``steps`` (default 0), and ``real_data``
    (default true; false keeps statistics alone). ``force`` replaces this rank's earlier steps in ``out``.
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | None = None,
        *,
        out: str | os.PathLike[str] | None = None,
        steps: int | str | Iterable[int] | None = None,
        real_data: bool | None = None,
        force: bool = False,
    ) -> None:
        from cinnbisect.agent.api.hooks import ApiHooks

        options, rank = load_options(config), current_rank() or 0
        options.out = os.path.abspath(out or options.out or _DEFAULT_OUT)
        if steps is not None:
            options.steps = steps_of(steps if isinstance(steps, (int, str)) else list(steps))
        if real_data is not None:
            options.real_data = real_data
        try:
            self._hooks = ApiHooks(options, rank)
        except Refusal as refusal:
            raise InputError(str(refusal)) from None
        if unknown := self._hooks.unknown:
            warnings.warn(f"target_op names APIs that are not traced, such as {unknown[0]}", stacklevel=2)
        _prepare(Path(options.out), rank, force)
        self._options, self._step, self._running = options, -1, False
        self._was_static: bool | None = None  # set while a step is being recorded

    def start(self) -> None:
        """Begin the next step."""
        if self._running:
            raise InputError("the Tracer has started already. Call stop() at the end of each step.")
        self._step, self._running = self._step + 1, True
        if self._options.records(self._step):
            self._was_static = self._hooks.allow_to_static(False)
            self._hooks.install()
            self._hooks.begin(self._step)

    def stop(self) -> None:
        """End the step, after its backward pass. When this returns, the step is on disk."""
        was_static, self._was_static, self._running = self._was_static, None, False
        if was_static is not None:
            self._hooks.uninstall()
            self._hooks.allow_to_static(was_static)
            with writing(Path(self._options.out)):
                self._hooks.end()

    def __enter__(self) -> Tracer:
        self.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self.stop()


def _prepare(out: Path, rank: int, force: bool) -> None:
    """Other ranks may be writing here already, so only this rank's steps are looked at."""
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
        names = [path.name for path in out.iterdir() if not path.name.startswith(".")]
        if set(names) - {"tensors"} and not api_trace.is_trace(out):
            raise InputError(f"{out} is no trace, and holds {min(names)}. Choose a new or empty directory.")
        earlier = [file for file in api_trace.part_files(out) if file.name.startswith(f"rank{rank}_")]
        if earlier and not force:
            raise InputError(f"{out} holds an earlier trace. Replace it with force=True, or change `out`.")
        for file in earlier:
            file.unlink()
        (out / "tensors").mkdir(exist_ok=True)
