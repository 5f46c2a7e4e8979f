"""What launchers put before each line when they merge the output of several processes."""

from __future__ import annotations

import re
from typing import NamedTuple

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_RANKS = [
    re.compile(pattern)
    for pattern in (
        # Open MPI's `[1,3]<stdout>:`, and Horovod's `[3]<stdout>:`
        r"[\[,](\d{1,6})\](?:\[[^\]]*\])?<std(?:out|err)>",
        # `[rank3]:` or `rank=3`, but not `local_rank=3`, which repeats on each machine
        r"(?i)(?<![a-z_-])(?:global[_ ])?rank[ :=_]{0,2}(\d{1,6})\b",
        r"\[default(\d{1,6})\]:",  # torchrun --tee
        r"workerlog\.(\d{1,6}):",  # grep over the files of Paddle's launcher
        r"^ *(\d{1,5}): ",  # srun --label
        r"^\[(\d{1,4})\] ",  # mpiexec -l; a longer number is more likely a process id or a time
    )
]
# These name a machine or a container. A name must hold a digit, so that `INFO: ` is not taken for one.
_HOSTS = [
    re.compile(pattern)
    for pattern in (
        r"^\[pod/([^\]]+)\] ",  # kubectl logs --prefix
        r"^([A-Za-z][A-Za-z_.-]*\d[\w.-]*) +\| ",  # docker compose
        r"^([A-Za-z][A-Za-z_.-]*\d[\w.-]*|\d+(?:\.\d+){3}): ",  # pdsh
    )
]
_MAX_PREFIX = 300  # characters; the launcher's part comes first, and the rest is the script's own text


class Prefix(NamedTuple):
    rank: int | None
    host: str


def parse_prefix(text: str) -> Prefix:
    """Read the rank, or else the host, from the text that stands before a process's own output."""
    text = _COLOUR.sub("", text[:_MAX_PREFIX])
    host = next((found for pattern in _HOSTS if (found := pattern.match(text))), None)
    for pattern in _RANKS:
        if found := pattern.search(text[host.end() :] if host and "workerlog" not in host[1] else text):
            return Prefix(int(found[1]), "")
    return Prefix(None, host[1] if host else "")
