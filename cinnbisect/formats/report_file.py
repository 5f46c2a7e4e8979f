"""``report.json``. Run paths are stored relative to it where they lie beside it, so the whole can move."""

from __future__ import annotations

import json
from pathlib import Path

import msgspec

from cinnbisect.agent.common.sealed import write_atomically
from cinnbisect.formats import run_files
from cinnbisect.model.errors import InputError
from cinnbisect.model.result import REPORT_FORMAT, Result

REPORT = "report.json"


class _Version(msgspec.Struct):
    format: int


def write_report(result: Result, path: Path) -> None:
    fields = msgspec.to_builtins(result)
    for info in (fields["base"], fields["other"]):
        if info["path"] and Path(info["path"]).resolve().is_relative_to(path.parent.resolve()):
            info["path"] = str(Path(info["path"]).resolve().relative_to(path.parent.resolve()))
    # One line a group keeps the top of the file readable and the rest small.
    groups = ",\n".join(msgspec.json.encode(group).decode() for group in fields.pop("groups"))
    head = json.dumps(fields, indent=2, ensure_ascii=False).removesuffix("\n}")
    write_atomically(path, f'{head},\n  "groups": [\n{groups}\n]\n}}\n'.encode(errors="replace"))


def read_report(out: Path) -> Result:
    """Read the report in the directory ``out``."""
    path = out / REPORT
    if not path.is_file():
        raise InputError(
            f"{out} has no {REPORT}. Give the --out directory of `cinnbisect run`, `diff` or `probe`."
        )
    content = run_files.read_bytes(path, out)
    version = run_files.decode(path, content, _Version, sealed=False).format
    if version != REPORT_FORMAT:
        raise InputError(
            f"{path} has report format {version}, and this release reads {REPORT_FORMAT}. Upgrade cinnbisect."
        )
    result = run_files.decode(path, content, Result, sealed=False)
    for info in (result.base, result.other):
        info.path = info.path and str(out.absolute() / info.path)
    return result
