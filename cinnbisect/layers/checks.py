"""PaDiff's checks of two dumps, and of two data loaders."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cinnbisect.analysis.verdict import conclude
from cinnbisect.layers.capture import frameworks, nests
from cinnbisect.layers.dumps.locate import compare_dumps
from cinnbisect.layers.options import GRADS, PHASES, WEIGHTS, LayerRules, choice, rules_of
from cinnbisect.layers.proxy import PathLike
from cinnbisect.model.tensor import DTYPES, ArrayTensor, Tensor
from cinnbisect.numerics.compare import compare
from cinnbisect.report import wording
from cinnbisect.report.terminal import Screen, print_result

Config = Mapping[str, Any] | None

_ENDED = object()


def _check(base: PathLike, other: PathLike, cfg: Config, parts: tuple[str, ...]) -> bool:
    result = conclude(compare_dumps(Path(base), Path(other), replace(rules_of(cfg), parts=parts)))
    print_result(result)
    return result.verdict == "match"


def check_report(
    report_path_0: PathLike, report_path_1: PathLike, cfg: Config = None, diff_phase: str = "both"
) -> bool:
    """Say whether each layer's outputs and input gradients agree in two dumps, at every step in them."""
    return _check(report_path_0, report_path_1, cfg, PHASES[choice("diff_phase", diff_phase, PHASES)])


def check_params(report_path_0: PathLike, report_path_1: PathLike, cfg: Config = None) -> bool:
    """Say whether the weights and their gradients agree."""
    return _check(report_path_0, report_path_1, cfg, (GRADS, WEIGHTS))


def check_weights(report_path_0: PathLike, report_path_1: PathLike, cfg: Config = None) -> bool:
    return _check(report_path_0, report_path_1, cfg, (WEIGHTS,))


def check_grads(report_path_0: PathLike, report_path_1: PathLike, cfg: Config = None) -> bool:
    return _check(report_path_0, report_path_1, cfg, (GRADS,))


def check_dataloader(first_loader: Iterable[Any], second_loader: Iterable[Any], **cfg: Any) -> bool:
    """Say whether two loaders give the same batches, and print the first that differs."""
    rules, number, problem = rules_of(cfg), 0, "the loaders are empty"
    for number, batches in enumerate(itertools.zip_longest(first_loader, second_loader, fillvalue=_ENDED), 1):
        if any(batch is _ENDED for batch in batches):
            which = "first" if batches[0] is _ENDED else "second"
            problem = f"the {which} loader ends before batch {number - 1}"
        elif problem := _batch_difference(batches[0], batches[1], rules):
            problem = f"batch {number - 1}{problem}"
        if problem:
            break
    if problem:
        Screen().labelled("MISMATCH  " if number else "INCONCLUSIVE  ", problem, "bold red")
    else:
        Screen().labelled("MATCH  ", f"{number:,} {'batch' if number == 1 else 'batches'}", "bold green")
    return not problem


def _items(batch: Any) -> dict[str, Any]:
    loaded = frameworks.loaded()

    def converted(item: Any) -> Any:
        host = next((framework.host for framework in loaded if framework.is_tensor(item)), None)
        if host is None and not isinstance(item, (np.ndarray, np.generic, int, float)):
            return item
        array = np.asarray(item) if host is None else host(item)
        return ArrayTensor(array) if array.dtype.name in DTYPES else array.tolist()

    return {key: converted(item) for key, item in nests.leaves(batch, lambda item: not nests.is_nest(item))}


def _batch_difference(first: Any, second: Any, rules: LayerRules) -> str:
    base, other = _items(first), _items(second)
    if len(base) != len(other):
        return f" has {wording.plural(len(base), 'item')} in the first loader, and {len(other)} in the second"
    counterparts = [other[label] for label in base] if base.keys() == other.keys() else other.values()
    for (label, left), right in zip(base.items(), counterparts):
        where = f", item {label}" if label else ""
        if isinstance(left, Tensor) and isinstance(right, Tensor):
            seen = compare(rules.reduced(left), rules.reduced(right), rules.tolerance)
            if not seen.agrees:
                return f"{where}: {wording.difference(seen)}"
        elif left != right:
            return f"{where}: {reprlib.repr(left)} became {reprlib.repr(right)}"
    return ""
