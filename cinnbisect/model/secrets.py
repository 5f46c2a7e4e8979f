"""Keep tokens and passwords out of everything that is shown.

A secret is known by where it stands: after an option such as ``--token``, or in a URL. From then on it is
hidden wherever it recurs, as in the script's own error message. So this process remembers each one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import msgspec

HIDDEN = "REDACTED"  # needs no quoting in a shell, a URL, Markdown or HTML

# Language models have `--pad_token` and `--max-new-token`. Baidu's services call their keys AK and SK.
_NAME = re.compile(
    r"(.*_)?(?<!pad_)(?<!eos_)(?<!bos_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)(?<!max_)(?<!new_)(?<!per_)"
    r"((api|auth|access)?token|pass(word|wd|phrase)|secret|credentials?|auth(orization)?|cookie|[as]k"
    r"|(api|access|secret|private|auth|app|license|wandb)_?key(_id)?|signature)|.*_pwd|__key"
)
_VALUE = r"""(?P<value>'[^'\n]+'|"[^"\n]+"|[^\s'"`]+)"""
_PLACES = [
    re.compile(pattern)
    for pattern in (
        rf"(?<![\w-])(?P<name>--[\w.-]+)(?:=| +(?!-)){_VALUE}",
        rf"\b(?P<name>[A-Z][A-Z0-9_]+)={_VALUE}",
        r"[?&](?P<name>[\w-]+)=(?P<value>[^\s&#'\"`]+)",
        r"://[^\s/:@'\"]*:(?P<value>[^\s/'\"]+)@",
        r"://(?P<value>[^\s/:@'\"]{8,})@",  # a token in the place of a user's name
        r"\bBearer +(?P<value>[\w.~+/=-]{8,})",
        # Source lines have `token=x1` and `token: Tensor`, so here a value is quoted, or long with a digit.
        r"""(?<![\w.-])(?P<name>[\w.-]+)['"]?\]? *[=:] *"""
        r"""(?P<value>'[^'\n]+'|"[^"\n]+"|(?=[\w+/-]*\d)[\w+/-]{8,}(?![\w(\[.]))""",
    )
]
_HINT = re.compile(r"(?i)token|pass[wp]|pwd|secret|credential|auth|cookie|[as]k\b|key|signature|bearer|://")
_SWITCH = re.compile(rf"(?i)true|false|none|{HIDDEN}|")  # as in `--use_auth true`
# Such a value would match sizes and words all over a report, so it is hidden only beside its name.
_COMMON = re.compile(r".{,3}|\d{,5}")
# These fields hold our own words, or lead to the runs. A password such as "base" must not damage them.
_OUR_FIELDS = {"verdict", "kind", "phase", "status", "ending", "favours", "dtype", "path", "checks"}

_known: set[str] = set()
_Thing = TypeVar("_Thing")


def _is_secret_name(name: str) -> bool:
    return bool(_NAME.fullmatch(re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name).lower()))


def _remember(value: str) -> None:
    if not (_SWITCH.fullmatch(value) or _COMMON.fullmatch(value)):
        in_a_shell = value.replace("'", "'\"'\"'")
        _known.update({value, unquote(value), quote(value, safe=""), repr(value)[1:-1], in_a_shell})


def learn(command: Sequence[str]) -> list[str]:
    """Remember the secrets of a command line, and return it without them."""
    words = []
    for before, word in itertools.pairwise(["", *command]):
        name, equals, value = word.partition("=")
        if before.startswith("-") and _is_secret_name(before) and not word.startswith("--"):
            name, equals, value = "", "", word
        elif not (equals and _is_secret_name(name)):
            value = ""
        _remember(value)
        words.append(word if _SWITCH.fullmatch(value) else f"{name}{equals}{HIDDEN}")
    return [hide(word) for word in words]


def learn_from_launch(command: Sequence[str]) -> None:
    """Like ``learn``. A shell script in the command may also pass a secret on, as ``--token $TOKEN``."""
    learn(command)
    for script in (Path(word) for word in command if word.endswith((".sh", ".bash"))):
        with contextlib.suppress(OSError, ValueError):
            text = os.path.expandvars(script.read_text("utf-8")) if script.is_file() else ""
            hide(text.replace("\\\n", " "))


def hide(text: str) -> str:
    for place in _PLACES if _HINT.search(text) else ():
        text = place.sub(_hide_value, _hide_known(text))
    return _hide_known(text)


def _hide_known(text: str) -> str:
    for secret in sorted((secret for secret in _known if secret in text), key=len, reverse=True):
        # A short secret may also be part of an innocent word.
        edges = ("", "") if len(secret) >= 8 else (r"(?<![^\W_])", r"(?![^\W_])")
        text = re.sub(re.escape(secret).join(edges), HIDDEN, text)
    return text


def _hide_value(found: re.Match[str]) -> str:
    name, value = found.groupdict().get("name"), found["value"].strip("'\"")
    if (name and not _is_secret_name(name)) or _SWITCH.fullmatch(value):
        return found[0]
    # In "--token is required" the next word is no secret, and must not vanish from the whole report.
    if not (name and value.isalpha()):
        _remember(value)
    start = found.start("value") - found.start()
    return found[0][:start] + found[0][start:].replace(value, HIDDEN, 1)


def hidden_in(thing: _Thing) -> _Thing:
    """Return a copy of nested data without its secrets."""
    while True:  # a secret may recur before the place by which it is known
        count, copy = len(_known), _hidden_in(thing)
        if len(_known) == count:
            return copy  # type: ignore[no-any-return]


def _hidden_in(thing: Any) -> Any:
    if isinstance(thing, str):
        return hide(thing)
    if isinstance(thing, dict):  # it may hold variables, such as HF_TOKEN
        learn([f"{key}={value}" for key, value in thing.items() if str(key).isupper()])
        return {key: _hidden_in(value) for key, value in thing.items()}
    if type(thing) in (list, tuple):
        return type(thing)(map(_hidden_in, thing))
    if isinstance(thing, msgspec.Struct):
        return msgspec.structs.replace(thing, **_hidden_fields(thing, thing.__struct_fields__))
    if dataclasses.is_dataclass(thing) and not isinstance(thing, type):
        return dataclasses.replace(thing, **_hidden_fields(thing, list(thing.__dataclass_fields__)))
    return thing


def _hidden_fields(thing: object, names: Sequence[str]) -> dict[str, Any]:
    fields = {name: getattr(thing, name) for name in names if name not in _OUR_FIELDS}
    if isinstance(fields.get("command"), list):
        fields["command"] = learn(fields["command"])
    return {name: _hidden_in(value) for name, value in fields.items()}
