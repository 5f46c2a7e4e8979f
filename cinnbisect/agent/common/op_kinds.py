"""Which ops are safe to run. Models and runs may come from elsewhere, so their ops may only compute."""

from __future__ import annotations

import re

# By the name without its dialect, and without the underscore of an op that writes in place.
_TALKING = (
    r"c_(?!embedding)\w+|(p|partial)_(send|recv|allgather)\w*|(send|recv)(_v2|_and_recv)?|mp_allreduce\w*"
    r"|all_(gather|reduce|to_all)\w*|alltoall|reduce(_scatter\w*)?|broadcast|\w*barrier\w*"
    r"|global_(gather|scatter)\w*|\w*comm_init\w*|\w*nccl\w*|dist_concat|distributed_\w+|(push|pull)_\w+"
    r"|listen_and_serv"
)
_UNSAFE = {
    "touches files": r"(save|load)(_combine)?|read|read_file|create_\w*reader",
    "runs other code": r"py_func|run_program|custom_\w+|ap_\w+|fusion_group|\w+_engine|cinn_\w+|cuda_graph",
    "talks to other processes": _TALKING,
}
# A saved model may hold these: in inference they need no other process.
_PARALLEL_LAYERS = r"(c_embedding|sync_batch_norm)\w*"
# These are harmless, but only move values in and out of a program.
_PLUMBING = r"data|print\w*|(shadow_)?feed\w*|fetch\w*|py_?layer\w*"


def _is(pattern: str, op: str) -> bool:
    return bool(re.fullmatch(pattern, op.rpartition(".")[2].rstrip("_")))


def why_unsafe(op: str) -> str | None:
    """Say what an op does beyond computing, as in "touches files"."""
    return next((why for why, pattern in _UNSAFE.items() if _is(pattern, op)), None)


def is_collective(op: str) -> bool:
    """Say whether an op's result depends on other processes, in training."""
    return op.startswith("pd_op.") and (_is(_TALKING, op) or _is(_PARALLEL_LAYERS, op))


def is_replayable(op: str) -> bool:
    """Say whether an op is safe to run, and computes its results from its operands alone."""
    return op.startswith("pd_op.") and not (why_unsafe(op) or is_collective(op) or _is(_PLUMBING, op))
