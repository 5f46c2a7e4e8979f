"""Give each source file of a result a name that is short, and yet says which file is meant.

A model zoo has hundreds of files called ``modeling.py``, of which a run may use only one. So a file is named
from the top of its package, or from the script's directory. If two still clash, both get more of their path.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePath

import msgspec

from cinnbisect.agent.common.frames import path_in_package
from cinnbisect.model.result import Finding, Group


def short_names(files: Iterable[str], script_directory: PurePath | None = None) -> dict[str, str]:
    parts = {file: PurePath(file).parts for file in files}
    depths = {file: len(PurePath(path_in_package(file)).parts) for file in parts}
    for file, depth in depths.items():
        if depth == 1 and script_directory and PurePath(file).is_relative_to(script_directory):
            depths[file] = len(PurePath(file).relative_to(script_directory).parts)
    while True:
        ends = {file: parts[file][-depth:] for file, depth in depths.items()}
        counts = Counter(ends.values())
        clashing = [file for file, end in ends.items() if counts[end] > 1 and len(end) < len(parts[file])]
        if not clashing:
            return {file: str(PurePath(*end)) for file, end in ends.items()}
        for file in clashing:
            depths[file] += 1


def name_sources(owners: Sequence[Group | Finding], command: Sequence[str]) -> None:
    """Set ``Source.name`` wherever a file's bare name is not enough. ``command`` started the script."""
    script = next((PurePath(word) for word in command[1:] if PurePath(word).is_absolute()), None)
    files = {source.file for owner in owners for source in owner.sources}
    names = short_names(files, script and script.parent)
    longer = {file: name for file, name in names.items() if name != PurePath(file).name}
    for owner in owners if longer else ():
        owner.sources = [msgspec.structs.replace(s, name=longer.get(s.file, "")) for s in owner.sources]
