"""The command's side of replay. Paddle runs in another process, where a segfault costs one answer."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import subprocess
from collections.abc import Mapping, Sequence
from typing import IO, Any

from cinnbisect.agent.common import wire
from cinnbisect.model.errors import ReplayError
from cinnbisect.model.run import Program
from cinnbisect.model.tensor import DTYPES, ArrayTensor, Tensor
from cinnbisect.runner.entry_points import agent_command
from cinnbisect.runner.environment import Interpreter, environment, with_huge_pages
from cinnbisect.runner.processes import ProcessTree

ANSWER_SECONDS = 300
PIPE_BYTES = 1 << 20  # at the default 64 KB, the processes take turns a hundred times per tensor
MAX_DEATHS = 10  # each restart imports Paddle again

# Replay must give the plain ops: no compiler, no decomposition, no buffer reuse.
_PLAIN = {
    **dict.fromkeys(
        ("FLAGS_prim_all", "FLAGS_prim_forward", "FLAGS_prim_backward", "FLAGS_check_nan_inf"), "0"
    ),
    **dict.fromkeys(("FLAGS_use_cinn", "FLAGS_pir_apply_inplace_pass"), "0"),
    "FLAGS_new_executor_serial_run": "1",  # spares a pool of threads per cut
    # Each cut reuses the last one's memory, which glibc would hand back to the system.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


class PaddleReplayer:
    """Starts Paddle at the first request, so a diff that needs no replay pays nothing."""

    def __init__(self, python: str, device: str = "cpu", env: Mapping[str, str] | None = None) -> None:
        self._python, self._device = python, device
        self._env = with_huge_pages(environment(env)) | _PLAIN
        self._env |= python.environment if isinstance(python, Interpreter) else {}
        self._tree: ProcessTree | None = None
        self._answers: IO[bytes] | None = None
        self._deaths = 0
        self.unavailable = ""  # why Paddle could not be started
        self.paddle = ""  # its version, once it has

    def __enter__(self) -> PaddleReplayer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._tree is not None and self._answers is not None:
            self._tree.root.kill()
            self._tree.stop()
            for pipe in (self._answers, self._tree.root.stdin):
                with contextlib.suppress(OSError):
                    assert pipe is not None
                    pipe.close()
        self._tree = self._answers = None

    def _start(self) -> None:
        ours, theirs = os.pipe()
        self._answers = os.fdopen(ours, "rb")
        silent: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        try:
            command = agent_command(self._python, "workers.replay", "serve", theirs)
            self._tree = ProcessTree(command, self._env, stdin=subprocess.PIPE, pass_fds=[theirs], **silent)
        finally:
            os.close(theirs)
        for pipe in (self._answers, self._tree.root.stdin):
            assert pipe is not None
            with contextlib.suppress(OSError):  # the system may allow less
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        try:
            self.paddle = self._receive()[0]["paddle"]
        except EOFError:
            # Its end of the pipe closes a moment before it has a status.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._tree.root.wait(1)
            killed = (self._tree.root.returncode or 0) < 0
            why = "was killed while importing Paddle" if killed else "cannot import Paddle 3"
            self.unavailable = f"{self._python} {why}"
            self.close()

    def _receive(self) -> tuple[dict[str, Any], wire.Arrays]:
        assert self._answers is not None
        if not select.select([self._answers], [], [], ANSWER_SECONDS)[0]:
            raise EOFError
        return wire.receive(self._answers)

    def __call__(
        self, program: Program, feeds: Mapping[int, Tensor], wanted: Sequence[int], wide: bool
    ) -> dict[int, Tensor]:
        if self._tree is None and not self.unavailable:
            self._start()
        if self._tree is None:
            raise ReplayError(self.unavailable)
        request = {
            "program": str(program.replay),
            "wanted": list(wanted),
            "wide": wide,
            "device": self._device,
        }
        arrays = {number: (tensor.array(), tensor.dtype) for number, tensor in feeds.items()}
        try:
            assert self._tree.root.stdin is not None
            wire.send(self._tree.root.stdin, request, arrays)
            answer, found = self._receive()
        except (EOFError, BrokenPipeError) as error:
            self.close()
            self._deaths += 1
            if self._deaths >= MAX_DEATHS:
                self.unavailable = f"Paddle crashed {MAX_DEATHS} times during replay"
            raise ReplayError("Paddle crashed or hung") from error
        if "error" in answer:
            raise ReplayError(_gist(answer["error"]))
        return {number: ArrayTensor(array.view(DTYPES[dtype])) for number, (array, dtype) in found.items()}


def _gist(error: str) -> str:
    lines = [line.strip() for line in error.splitlines() if line.strip()]
    return next((line for line in lines if line.startswith("(") or "Error:" in line), lines[0])[:160]
