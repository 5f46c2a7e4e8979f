"""``cinnbisect show``"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cinnbisect.cli import shared
from cinnbisect.model.errors import InputError

if TYPE_CHECKING:
    from cinnbisect.model.tensor import Tensor

ORDER = 60

_EXPORTS = {
    "npz": "write the tensors of GROUP, from both runs",
    "csv": "write the table of groups, for a spreadsheet",
    "dot": "write the graph of groups, for Graphviz",
    "graphml": "write the graph of groups as GraphML",
}
_EXAMPLE = """\
cinnbisect show cinnbisect-runs/1 --status wrong
cinnbisect show cinnbisect-runs/1 17 --npz group17.npz
cinnbisect show dumps/fusion_op_programs.py"""


def register(subparsers: Any) -> None:
    summary = "list the groups of a result, a run or a CINN dump, or look at one"
    parser = shared.add_command(subparsers, "show", summary, _EXAMPLE, run)
    parser.add_argument("path", type=Path, metavar="PATH", help="an --out directory, a run, or a CINN dump")
    parser.add_argument("group", type=int, nargs="?", metavar="GROUP", help="the group to show in full")
    parser.add_argument(
        "--status",
        action="append",
        choices=("wrong", "inherits", "unchecked", "agrees"),
        help="list only these groups, in --csv too; may be repeated",
    )
    parser.add_argument("--step", type=int, help="the step of GROUP's tensors (default: its first worst)")
    parser.add_argument("--rank", type=int, help="their rank (default: likewise)")
    parser.add_argument("--call", type=int, help="their call within that step and rank, counted from 0")
    for name, text in _EXPORTS.items():
        parser.add_argument(f"--{name}", type=Path, metavar="FILE", help=text)
    parser.add_argument("--force", action="store_true", help="let an export replace an existing file")


def run(args: argparse.Namespace) -> int:
    from cinnbisect.report import exports, show
    from cinnbisect.report.saved import open_saved

    for option in ("npz", "step", "rank", "call"):
        if getattr(args, option) is not None and args.group is None:
            raise InputError(f"--{option} needs a GROUP, as in `cinnbisect show PATH 17 --{option} ...`.")
    targets = [path for name in _EXPORTS if (path := getattr(args, name))]
    exports.check_targets(targets, args.force)
    saved = open_saved(args.path)
    everything = saved.result.groups
    listed = [group for group in everything if not args.status or group.status in args.status]
    group = None if args.group is None else saved.group(args.group)
    check = saved.check(group, args.step, args.rank, args.call) if group else None
    if group and args.npz:
        exports.write_npz(_stored(saved.tensors(group, check)), args.npz)
    for path, write, groups in (
        (args.csv, exports.write_table, listed),
        (args.dot, exports.write_dot, everything),
        (args.graphml, exports.write_graphml, everything),
    ):
        if path:
            write(groups, path)
    for path in targets:
        shared.progress(f"Wrote {path}\n")
    if group:
        show.show_group(saved, group, check)
    elif not targets:
        show.list_groups(saved, listed)
    sys.stdout.flush()
    return 0


def _stored(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    stored = {name: tensor for name, tensor in tensors.items() if tensor.stored}
    if not stored:
        advice = " Record again with a larger --budget." if tensors else ""
        raise InputError(f"none of this group's tensors was kept.{advice}")
    if lost := [name for name in tensors if name not in stored]:
        shared.progress(f"Left out, since they did not fit the disk budget: {', '.join(lost)}\n")
    return stored
