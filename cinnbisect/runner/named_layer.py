"""Check that the layer class of ``--to-static`` was really compiled."""

from __future__ import annotations

import difflib

from cinnbisect.model.errors import InputError
from cinnbisect.runner.status import ProcessStatus

MAX_SUGGESTIONS = 8


def check_class_name(name: str) -> str:
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(
            f"--to-static {name!r} is not the name of a class. Write it as BertModel, or with its module, "
            "as in bert.modeling.BertModel."
        )
    return name


def why_not_compiled(name: str, statuses: list[ProcessStatus]) -> str:
    """Return "" if the class was called. If not, a match of other functions would pass for a match of it."""
    if not name or any(s.layer_called for s in statuses) or not any(s.paddle for s in statuses):
        return ""
    if any(status.layer_made for status in statuses):
        return (
            f"the script made a {name}, but did not call its forward in the recorded steps, other than from "
            "a function that it compiles itself. Give --to-static a class that it calls, or other --steps"
        )
    made = sorted({kind for status in statuses for kind in status.layer_classes})
    # The user's own classes are the likelier ones to be meant.
    own = [kind for kind in made if not kind.startswith("paddle.")] or made
    short = list(dict.fromkeys(kind.rpartition(".")[2] for kind in own))
    nearest = difflib.get_close_matches(name.rpartition(".")[2], short, MAX_SUGGESTIONS, cutoff=0)
    choice = f"Give --to-static one that it makes, such as {', '.join(nearest)}" if made else "It made none"
    return f"the script made no layer of the class {name}. {choice}"
