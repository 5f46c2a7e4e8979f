"""Read a small YAML file that a user wrote."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from cinnbisect.formats.text_file import decode
from cinnbisect.model.errors import InputError

MAX_BYTES = 256 << 10
MAX_NESTING = 20
MAX_NODES = 20_000  # with aliases expanded


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence that names the nearest known word, or else all of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), choices, 1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."


def _check_size(text: str) -> None:
    """Count from the event stream, before anything is built or expanded."""
    sizes: dict[str | None, int] = {}
    open_nodes: list[tuple[str | None, int]] = []
    total = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, total))
            sizes[event.anchor] = MAX_NODES  # until it ends: an alias inside it would recur
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_nodes.pop()
            sizes[anchor] = total - start
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_nodes) > MAX_NESTING:
            raise ValueError(f"it nests deeper than {MAX_NESTING} levels")
        if total > MAX_NODES:
            raise ValueError(f"with its aliases expanded it holds more than {MAX_NODES} items")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise ValueError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 010 as 8 and 1:30 as 90. Variables' values must reach the script as they were typed.
def _integer(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> int | str:
    number = loader.construct_yaml_int(node)
    return number if str(number) == node.value else str(node.value)


def _text(_: yaml.SafeLoader, node: yaml.ScalarNode) -> str:
    return str(node.value)


_Loader.add_constructor("tag:yaml.org,2002:int", _integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _text)


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 10} KB")
        text = decode(content, path)
        _check_size(text)
        data = yaml.load(text, _Loader)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "Indent with spaces, and write `key: value` with a space after the colon."
        raise InputError(f"{path} is not valid YAML{line}: {error.problem}. {hint}") from error
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be used: {str(error).splitlines()[0]}. Correct the file.") from error
    if not isinstance(data, dict):
        raise InputError(f"{path} must hold `key: value` lines, with a space after each colon.")
    return {str(key): value for key, value in data.items()}
