"""``cinnbisect diff``"""

from __future__ import annotations

import argparse
import importlib
from pathlib import Path
from typing import Any

from cinnbisect.cli import shared

ORDER = 30

# Other tools' formats. Each module has `recognises(path)` and
# `diff(base, other, tolerance, out, args) -> (result, runs or None)`.
_FOREIGN = ("cinnbisect.layers.saved",)


def register(subparsers: Any) -> None:
    example = "cinnbisect diff base/ cinn/ --rtol 1e-3"
    parser = shared.add_command(subparsers, "diff", "compare two saved runs", example, run)
    parser.add_argument("base", type=Path, metavar="BASE", help="the reference")
    parser.add_argument("other", type=Path, metavar="OTHER", help="the run to judge")
    shared.add_tolerance(parser)
    shared.add_python(parser)
    shared.add_out(parser)


def run(args: argparse.Namespace) -> int:
    from cinnbisect.formats.run_dir import is_run, open_run
    from cinnbisect.pipeline.compare import compare_runs
    from cinnbisect.pipeline.out_dir import claim
    from cinnbisect.runner.script import find_python

    paths, tolerance = (args.base, args.other), shared.tolerance_of(args)
    if not any(map(is_run, paths)):
        for module in map(importlib.import_module, _FOREIGN):
            if any(map(module.recognises, paths)):
                with claim(args.out, args.force, paths) as out:
                    result, runs = module.diff(args.base, args.other, tolerance, out, args)
                    return shared.finish(result, out, runs)
    base, other = map(open_run, paths)
    with claim(args.out, args.force, paths) as out:
        return shared.finish(
            compare_runs(base, other, tolerance, find_python(args.python)), out, (base, other)
        )
