"""The command's side of replay. Paddle runs in another process, where a segfault costs one answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from cinnbisect.agent.common.error_text import error_line
from cinnbisect.model.errors import ReplayError
from cinnbisect.model.run import Program, RunInfo
from cinnbisect.model.tensor import DTYPES, ArrayTensor, Tensor
from cinnbisect.runner.entry_points import Entry
from cinnbisect.runner.environment import environment, with_huge_pages
from cinnbisect.runner.worker import NoPaddle, Worker

ANSWER_SECONDS = 300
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
    """Reruns ops on ``device``, or on the CPU if this Paddle cannot use that."""

    def __init__(
        self,
        python: str,
        device: str = "cpu",
        env: Mapping[str, str] | None = None,
        build: RunInfo | None = None,
    ) -> None:
        """With ``build``, no other Paddle than that run's may replay."""
        self._build = build
        self._worker = Worker(python, Entry.REPLAY, with_huge_pages(environment(env)) | _PLAIN, device)
        self._device, self._deaths = device, 0
        self.unavailable = ""  # why Paddle could not be started
        self.paddle = ""  # its version, once it has
        self.notices: list[str] = []

    def __enter__(self) -> PaddleReplayer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the card. A later request starts the worker again."""
        self._worker.close()

    def _start(self) -> None:
        try:
            greeting = self._worker.start().fields
        except NoPaddle as error:
            self.unavailable = error.reason
            return
        self.paddle, build = greeting["paddle"], self._build
        if build is not None and (
            build.commit != greeting["commit"] if build.commit else build.paddle != self.paddle
        ):
            self.unavailable = f"the runs come from two builds, and Paddle {self.paddle} is not the base's"
        if greeting["device"] == "cpu" and self._device != "cpu":
            self.notices = [f"replay ran on the CPU, because this Paddle cannot use {self._device}"]

    def __call__(
        self, program: Program, feeds: Mapping[int, Tensor], wanted: Sequence[int], wide: bool
    ) -> dict[int, Tensor]:
        if not self.unavailable:
            self._start()
        if self.unavailable:
            raise ReplayError(self.unavailable)
        request = {"program": str(program.replay), "wanted": list(wanted), "wide": wide}
        arrays = {number: (tensor.array(), tensor.dtype) for number, tensor in feeds.items()}
        reply = self._worker.ask(request, arrays, ANSWER_SECONDS)
        if reply.error:
            raise ReplayError(error_line(reply.error, 160))
        if not reply.done:
            self._deaths += 1
            if self._deaths >= MAX_DEATHS:
                self.unavailable = f"Paddle crashed {MAX_DEATHS} times during replay"
            raise ReplayError("Paddle crashed or hung")
        return {n: ArrayTensor(array.view(DTYPES[dtype])) for n, (array, dtype) in reply.arrays.items()}
