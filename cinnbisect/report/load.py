"""The notebook API."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import networkx as nx

from cinnbisect.model.result import Finding, Group, Verdict
from cinnbisect.model.tensor import Array, Tensor
from cinnbisect.report import wording
from cinnbisect.report.graph import group_graph
from cinnbisect.report.saved import Saved, open_saved


class Report:
    """A result, a single run or a CINN dump. :func:`load` makes one."""

    def __init__(self, saved: Saved) -> None:
        self._saved = saved

    @property
    def verdict(self) -> Verdict | None:
        """None for a single run or a dump, where nothing was compared."""
        return self._saved.result.verdict if self._saved.kind == "result" else None

    @property
    def findings(self) -> list[Finding]:
        """The groups that make an error, in execution order, with the fields of ``report.json``."""
        return list(self._saved.result.findings)

    @property
    def groups(self) -> list[Group]:
        """All groups. A group's ``id`` is its position here."""
        return list(self._saved.result.groups)

    def graph(self) -> nx.DiGraph[int]:
        """Return the groups by id, with an edge to each from those that it reads.

        A node has the text attributes ``status``, ``phase``, ``kernels``, ``ops``, ``source``, ``layer``,
        ``program`` and ``reason``, and the number ``error`` if the group was compared with the base run.
        """
        return group_graph(self._saved.result.groups)

    def tensors(
        self, group: int, *, step: int | None = None, rank: int | None = None, call: int | None = None
    ) -> Mapping[str, Array]:
        """Return a group's tensors by name. Each is read from disk when it is looked up.

        ``input_0`` and ``output_0`` are the compiled run's, ``base_input_0`` and ``base_output_0`` the
        base run's, and ``base_value_17`` is ``%17`` of the base program, a value inside the group.
        They come from the first call in which the group is at its worst. ``step`` and ``rank`` narrow
        the calls, and ``call`` picks one of those that remain, counted from 0.

        Raises ``InputError`` if there is no such group or call, or the runs are gone.
        """
        chosen = self._saved.group(group)
        return _Arrays(self._saved.tensors(chosen, self._saved.check(chosen, step, rank, call)))

    def __repr__(self) -> str:
        groups = wording.plural(len(self._saved.result.groups), "group")
        return f"<cinnbisect.Report {str(self._saved.path)!r}: {self.verdict or self._saved.kind}, {groups}>"


class _Arrays(Mapping[str, Array]):
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> Array:
        array = self._tensors[name].array()
        return array if array.flags.writeable else array.copy()

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        types = (f"{name}: {wording.tensor_type(t.dtype, t.shape)}" for name, t in self._tensors.items())
        return f"<tensors {', '.join(types)}>"


def load(path: str | os.PathLike[str]) -> Report:
    """Open the ``--out`` directory of a command, a run directory, or a CINN dump. Paddle is not needed.

    Raises ``InputError`` if the path is none of these, or is damaged.
    """
    return Report(open_saved(Path(path).expanduser()))
