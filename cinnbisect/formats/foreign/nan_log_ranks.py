"""One log for each rank, whether the ranks wrote files of their own or a launcher merged their output."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cinnbisect.formats.foreign import nan_log
from cinnbisect.formats.foreign.nan_log import MARK, WorkerLog
from cinnbisect.model.errors import InputError

_DEVICE = re.compile(r"\[device=([a-z_]{1,20}:[0-9]{1,4}),")  # `gpu:1` or `xpu:1`, and not `cpu`
# What launchers put before each line when they merge the output of several processes.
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


class _Sender(NamedTuple):
    """All that a row says about the process that printed it."""

    rank: int | None = None
    host: str = ""
    device: str = ""


@dataclass
class RankLog:
    log: WorkerLog
    rank: int
    # Where the log gives no rank and `rank` is only a count: the host and device that it stands for.
    origin: str = ""
    merged: bool = False  # its rows were picked from a launcher's output

    @property
    def name(self) -> str:
        file = self.log.path.name
        return f"{file} {self.origin or f'rank {self.rank}'}" if self.merged else file


@contextlib.contextmanager
def open_ranks(files: Sequence[Path]) -> Iterator[list[RankLog]]:
    """Several files hold one rank each. A single one may hold many, which go to temporary files."""
    senders = _senders(files[0]) if len(files) == 1 else set()
    owners = _owners(senders)
    if len(set(owners.values())) < 2:
        stated = next((sender.rank for sender in senders if sender.rank is not None), None)
        numbers = [nan_log.worker_number(file) if stated is None else stated for file in files]
        yield [RankLog(WorkerLog(file), rank, merged=bool(stated)) for file, rank in zip(files, numbers)]
        return
    with tempfile.TemporaryDirectory(prefix="cinnbisect-ranks-") as scratch:
        ranks = _number(set(owners.values()))
        extracts = {owner: Path(scratch, str(rank)) for owner, rank in ranks.items()}
        _split(files[0], {sender: extracts[owner] for sender, owner in owners.items()})
        yield [RankLog(WorkerLog(files[0], extracts[o]), n, _origin(o), True) for o, n in ranks.items()]


def _parse_prefix(text: str) -> tuple[int | None, str]:
    """Read the rank, or else the host, from the text that stands before a process's own output."""
    text = _COLOUR.sub("", text[:_MAX_PREFIX])
    host = next((found for pattern in _HOSTS if (found := pattern.match(text))), None)
    for pattern in _RANKS:
        if found := pattern.search(text[host.end() :] if host and "workerlog" not in host[1] else text):
            return int(found[1]), ""
    return None, host[1] if host else ""


def _rows_of(line: str) -> Iterator[tuple[_Sender, str]]:
    """Processes that share a terminal may print their rows on one line."""
    before, *rows = line.split(MARK)
    rank, host = _parse_prefix(before) if before and rows else (None, "")
    for row in rows:
        device = _DEVICE.search(row) if rank is None else None
        yield _Sender(rank, host, device[1] if device else ""), MARK + row


def _senders(path: Path) -> set[_Sender]:
    found: set[_Sender] = set()
    for lines in nan_log.read_lines(path):
        text = "\n" + "\n".join(lines)
        if text.count(MARK) == text.count(f"\n{MARK}"):  # no prefixes, the usual case, is quicker this way
            devices = _DEVICE.findall(text)
            found.update(_Sender(device=device) for device in set(devices))
            found.update([_Sender()] if len(devices) < text.count(MARK) else [])
        else:
            found.update(sender for line in lines for sender, _ in _rows_of(line))
    return found


def _owners(senders: set[_Sender]) -> dict[_Sender, _Sender]:
    """Return the process behind each sender. One process prints rows of both the CPU and its own GPU."""
    devices: dict[str, set[str]] = defaultdict(set)
    for sender in senders:
        devices[sender.host].update([sender.device] if sender.device else [])
    owners = {s: s if len(devices[s.host]) > 1 else s._replace(device="") for s in senders}
    named = set(owners.values()) - {_Sender()}
    # A prefix on only some lines of a single process is the script's own, and no sign of a second process.
    return dict.fromkeys(senders, _Sender()) if len(named) < 2 else owners


def _number(owners: set[_Sender]) -> dict[_Sender, int]:
    """Use the launcher's rank, or on one machine the device's number. Count on from there for the rest."""
    ranks = {owner: owner.rank for owner in owners if owner.rank is not None}
    if not ranks and not any(owner.host for owner in owners):
        by_device = {owner: int(owner.device.partition(":")[2]) for owner in owners if owner.device}
        ranks = by_device if len(set(by_device.values())) == len(by_device) else {}
    for owner in sorted(owners - ranks.keys(), key=_natural_order):
        ranks[owner] = max(ranks.values(), default=-1) + 1
    return dict(sorted(ranks.items(), key=lambda item: item[1]))


def _natural_order(owner: _Sender) -> tuple[bool, str]:
    return not owner.device, re.sub(r"\d+", lambda digits: digits[0].zfill(20), _origin(owner))


def _origin(owner: _Sender) -> str:
    if owner.rank is not None:
        return ""
    return f"{owner.host} {owner.device}".strip() or "rows that name no rank or GPU"


def _split(path: Path, targets: dict[_Sender, Path]) -> None:
    number = 0
    for lines in nan_log.read_lines(path):
        batches: dict[Path, list[str]] = defaultdict(list)
        for line in lines:
            number += 1
            for sender, row in _rows_of(line):
                if sender not in targets:
                    raise InputError(f"{path} changed while it was read. Copy it, and give the copy.")
                batches[targets[sender]].append(f"{number} {row}\n")
        try:
            for target, rows in batches.items():
                with open(target, "a", encoding="utf-8") as file:
                    file.writelines(rows)
        except OSError as error:
            raise InputError(f"cannot split {path}: {error.strerror}. Give TMPDIR more room.") from error
