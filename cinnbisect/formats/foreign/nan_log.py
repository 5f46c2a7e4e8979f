"""The logs that Paddle writes under ``FLAGS_check_nan_inf``, read a line at a time."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from cinnbisect.agent.common.text import encoding_of
from cinnbisect.model.errors import InputError

MARK = "[PRECISION]"
_BLOCK = 1 << 20  # characters; of a longer line only the end is kept
# A file is a log if it has a row within this many bytes of either end, so a huge file of another kind
# is refused at once. At level 3 the rows begin with training, and at level 0 they end the file.
SEARCHED_BYTES = 256 << 20
_MAX_HEAD = 1100  # characters; `_ROW` accepts no longer header, so the quick path must not either

_NUMBER = r"([-+]?(?:[0-9]{1,40}(?:\.[0-9]{0,40})?(?:[eE][-+]?[0-9]{1,3})?|inf|nan))(?:\([a-z]+\))?"
_COUNT = r"([0-9]{1,19})"
_ROW = re.compile(
    r"\[PRECISION\] (?:\[ERROR\] )?in \[device=[^,]{0,80}, (op=[^\]]{1,1000}\], numel=[0-9]{1,19}), "
    rf"(?:num_nan={_COUNT}, num_inf={_COUNT}, )?(?:num_zero={_COUNT}, )?"
    rf"max={_NUMBER}, min={_NUMBER}, mean={_NUMBER}"
)
# Nearly every line has this form, which matches in a third of the time.
_PLAIN_NUMBER = r"(-?[0-9]\.[0-9]{6}e[-+][0-9][0-9])"
_PLAIN_ROW = re.compile(
    r"\[PRECISION\] in \[device=[^,]*, ([^\]]*\], numel=[0-9]{1,19}), "
    rf"num_zero={_COUNT}, max={_PLAIN_NUMBER}, min={_PLAIN_NUMBER}, mean={_PLAIN_NUMBER}"
)
_HEADER = re.compile(r"op=([^,]*), tensor=(.*), dtype=([^,]*)\], numel=([0-9]+)")
_OPENING = re.compile(r"\[PRECISION\]\s*(?:\[|in?\b|$)")  # how a row begins, even a damaged one
_SCIENTIFIC = re.compile(r"-?[0-9]\.[0-9]{6}e[-+][0-9]{2}")
SHORT_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}

_ADDRESS = re.compile(r"0x[0-9a-f]+_?")
_CAST_SUFFIX = re.compile(r"\.cast_(?:fp16|bf16|fp32)(?:_[0-9]+)?")
# Names that only number a program's values. One more op shifts them all, so they cannot pair rows.
_COUNTED = re.compile(r"(?:\w*(?:inner_var|middle|output|input|_grad|eager_\w*tmp|generated_tensor)_[0-9]+)?")
_CASTS_AND_COPIES = frozenset(
    {"cast", "cast_grad", "transfer_dtype", "transfer_layout", "onednn_to_paddle_layout", "share_buffer"}
    | {"memcpy", "memcpy_d2h", "memcpy_h2d", "shadow_feed", "feed"}
)
# What scales a loss and unscales its gradients. `GradScaler` multiplies, which counts for a scalar only.
_SCALING = frozenset({"scale", "scale_grad", "full", "check_finite_and_unscale", "update_loss_scaling"})
_OPTIMIZER = re.compile(
    r"(?:merged_|fused_|lars_)?(?:sgd|momentum|[nr]?adam[wx]?|adamax|adagrad|adadelta|rmsprop|lamb)"
)


class RowHeader(Struct, gc=False):
    """The part of a row before its statistics. Every step repeats it, so it is parsed once."""

    op: str
    tensor: str
    dtype: str
    numel: int
    name: str  # the tensor's, without what changes from run to run
    key: str  # equal for the rows that may be counterparts
    is_cast: bool  # a cast or a copy, which one run may have and the other lack
    gradient: bool  # the op is a backward op
    optimizer: bool
    scales: bool  # the op may be part of loss scaling


class LogRow(Struct, gc=False, eq=False):
    header: RowHeader
    line: int
    nan: int
    inf: int
    max: float
    min: float
    mean: float
    zero_text: str  # the numbers as they were printed, which is quicker than printing them again
    max_text: str
    min_text: str
    mean_text: str
    position: int = 0  # set while pairing
    repeats: bool = False  # likewise: an in-place op's second line about one tensor
    taken: bool = False

    @property
    def nonfinite(self) -> str:
        counts = [f"{count:,} {name}" for name, count in (("NaN", self.nan), ("Inf", self.inf)) if count]
        return " and ".join(counts)

    @property
    def numbers(self) -> str:
        return f"min {self.min:.4g}, max {self.max:.4g}, {self.nonfinite}".removesuffix(", ")


class StepCounter:
    """A log does not mark steps. One ends with the optimizer's rows that follow a backward pass."""

    def __init__(self) -> None:
        self._step, self._in_backward, self._updating = 0, False, False

    def advance(self, row: LogRow) -> None:
        if self._updating and not row.header.optimizer:
            self._step, self._updating = self._step + 1, False
        if self._in_backward and row.header.optimizer:
            self._in_backward, self._updating = False, True
        self._in_backward = self._in_backward or row.header.gradient

    def step_of(self, row: LogRow) -> int:
        """Return the step of the latest row."""
        # Other ops may run between two updates. An update before any gradient is still the last step's.
        is_late_update = row.header.optimizer and not self._updating and self._step > 0
        return self._step - is_late_update


@functools.lru_cache(maxsize=200_000)  # far more than one step has, yet a bound on memory
def _header(text: str) -> RowHeader | None:
    found = _HEADER.fullmatch(text) if len(text) <= _MAX_HEAD else None
    if found is None:
        return None
    op, tensor, dtype, numel = found.groups()
    dtype = SHORT_DTYPES.get(dtype, dtype)
    name = _CAST_SUFFIX.sub("", _ADDRESS.sub("", tensor))
    plain = op.removeprefix("pd_op.").rstrip("_").removesuffix("_intermediate")
    is_cast = plain in _CASTS_AND_COPIES
    key = f"{plain} {numel} {dtype if is_cast else ''} {'' if _COUNTED.fullmatch(name) else name}"
    gradient, optimizer = plain.endswith("_grad"), _OPTIMIZER.fullmatch(plain) is not None
    scales = plain in _SCALING or (plain.startswith("multiply") and numel == "1")
    return RowHeader(op, tensor, dtype, int(numel), name, key, is_cast, gradient, optimizer, scales)


def read_lines(path: Path) -> Iterator[list[str]]:
    """Yield a file's lines, many at a time."""
    try:
        with open(path, "rb") as raw:
            encoding = encoding_of(raw.read(2))
        with open(path, encoding=encoding, errors="replace") as file:
            rest = ""
            while block := file.read(_BLOCK):
                *lines, rest = (rest[-_BLOCK:] + block).split("\n")
                yield lines
            yield [rest]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error


class WorkerLog:
    """One worker's rows. Lines of any other kind are skipped."""

    def __init__(self, path: Path, extract: Path | None = None) -> None:
        """``extract`` holds this worker's rows of a merged file, each after its line number and a space."""
        self.path, self._extract = path, extract
        self.damaged = 0  # rows that were cut short or garbled
        self.first_damaged = 0

    def __iter__(self) -> Iterator[LogRow]:
        plain = _PLAIN_ROW.fullmatch
        for n, line in self._numbered_lines():
            if found := plain(line):
                head, zero, high, low, mean = found.groups()
                if header := _header(head):
                    yield LogRow(header, n, 0, 0, float(high), float(low), float(mean), zero, high, low, mean)
                    continue
            if "PRECISION" in line:
                yield from self._any_rows(line, n)

    def _numbered_lines(self) -> Iterator[tuple[int, str]]:
        lines = itertools.chain.from_iterable(read_lines(self._extract or self.path))
        if self._extract is None:
            return enumerate(lines, 1)
        return ((int(number), text) for number, _, text in (line.partition(" ") for line in lines if line))

    def describe_damage(self) -> str:
        rows = f"{self.damaged:,} unreadable row{'s' * (self.damaged != 1)}"
        return f"{self.path} has {rows}, the first at line {self.first_damaged}"

    def _any_rows(self, line: str, number: int) -> list[LogRow]:
        """Take the rows of any line, even one that a launcher has prefixed or two threads have shared."""
        rows = [row for found in _ROW.finditer(" ".join(line.split())) if (row := _row(found, number))]
        if (lost := len(_OPENING.findall(line)) - len(rows)) > 0:
            self.damaged += lost
            self.first_damaged = self.first_damaged or number
        return rows


def _row(found: re.Match[str], number: int) -> LogRow | None:
    head, nan, inf, zero, high, low, mean = found.groups("")
    if (header := _header(head)) is None or _was_cut(mean, high):
        return None
    nans, infs = (int(nan), int(inf)) if nan else (0, 0)
    return LogRow(header, number, nans, infs, float(high), float(low), float(mean), zero, high, low, mean)


def _was_cut(mean: str, high: str) -> bool:
    """A killed run may end in `mean=3.90`: a valid number, but it has lost its exponent."""
    return mean[-1] not in "fn" and bool(_SCIENTIFIC.fullmatch(high)) and not _SCIENTIFIC.fullmatch(mean)


def has_mark(path: Path) -> bool:
    """Search the bytes at both ends of a file. Decoding them would take many times as long."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            # Without its last byte, UTF-16 text reads the same in either byte order.
            mark = MARK.encode("utf-16-le")[:-1] if encoding_of(file.read(2)) == "utf-16" else MARK.encode()
            head = range(0, min(size, SEARCHED_BYTES), _BLOCK)
            tail = range(max(size - SEARCHED_BYTES, SEARCHED_BYTES), size, _BLOCK)
            starts = itertools.chain(head, tail)
            return any(mark in os.pread(file.fileno(), _BLOCK + len(mark), start) for start in starts)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error


def _is_partly_searched(path: Path) -> bool:
    return path.stat().st_size > 2 * SEARCHED_BYTES


def _worker_files(directory: Path) -> list[Path]:
    try:
        files = [path for path in directory.iterdir() if path.is_file() and not path.name.startswith(".")]
    except OSError as error:
        raise InputError(f"cannot read {directory}: {error.strerror}. Check its permissions.") from error
    files = [path for path in files if path.suffix not in (".csv", ".xlsx")]
    # Paddle's own files, or else what its launcher kept of each rank's output.
    found = [path for path in files if "worker_" in path.name]
    found = found or [path for path in files if path.name.startswith("workerlog.")]
    return sorted(found, key=lambda path: (worker_number(path), path.name))


def worker_number(path: Path) -> int:
    digits = re.findall(r"[0-9]{1,9}", path.name.partition("worker")[2])
    return int(digits[-1]) if digits else 0


def is_log(path: Path) -> bool:
    if path.is_dir():
        return bool(_worker_files(path))
    # A huge file may be a log with rows only in its middle, and `workers` says what to do about that.
    return path.is_file() and ("worker" in path.name or _is_partly_searched(path) or has_mark(path))


def workers(path: Path) -> list[Path]:
    """Return a side's log files. Raise ``InputError`` if it has no row at all."""
    advice = "Run the script with FLAGS_check_nan_inf=1 and FLAGS_check_nan_inf_level=3."
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a NaN/Inf log, or a directory of worker_* files.")
    if not path.is_dir() and not path.is_file():
        raise InputError(f"{path} is not a plain file. Save the log to one first.")
    files = _worker_files(path) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path} holds no worker_* file. {advice}")
    for file in files:
        if file != path and not file.resolve().is_relative_to(path.resolve()):
            raise InputError(f"{file} is a link that leads out of {path}. Copy the log there, or name it.")
        log, marked = WorkerLog(file), has_mark(file)
        if not marked and _is_partly_searched(file):
            raise InputError(
                f"{file} has no {MARK} line in its first or last {SEARCHED_BYTES >> 20} MB, so it is not "
                "taken for a NaN/Inf log. If it is one, give a file with only its PRECISION lines."
            )
        if not (marked and next(iter(log), None)):
            if log.damaged:
                raise InputError(f"{log.describe_damage()}, and no other. Use the log as Paddle wrote it.")
            raise InputError(f"{file} has no {MARK} line. {advice}")
    return files
