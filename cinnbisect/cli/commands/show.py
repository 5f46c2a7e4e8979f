"""``cinnbisect show``"""

from __future__ import annotations

import argparse
import sys

from cinnbisect.cli import output
from cinnbisect.cli.parsers import EXPORTS
from cinnbisect.model.errors import InputError
from cinnbisect.model.tensor import Tensor
from cinnbisect.nan_logs import show as nan_logs
from cinnbisect.report import exports, show
from cinnbisect.report.saved import open_saved


def run(args: argparse.Namespace) -> int:
    for option in ("npz", "step", "rank", "call"):
        if getattr(args, option) is not None and args.group is None:
            raise InputError(f"--{option} needs a GROUP, as in `cinnbisect show PATH 17 --{option} ...`.")
    targets = [path for name in EXPORTS if (path := getattr(args, name))]
    if nan_logs.recognises(args.path):
        if targets or args.status or args.group is not None:
            raise InputError(f"{args.path} is a NaN/Inf log, which has no groups. Give the path alone.")
        nan_logs.show_log(args.path)
        sys.stdout.flush()
        return 0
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
        output.progress(f"Wrote {path}\n")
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
        output.progress(f"Left out, since they did not fit the disk budget: {', '.join(lost)}\n")
    return stored
