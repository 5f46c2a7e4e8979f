"""``cinnbisect diff``"""

from __future__ import annotations

import argparse

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.cli import output
from cinnbisect.pipeline.out_dir import claim
from cinnbisect.sources import DiffRequest, source_of


def run(args: argparse.Namespace) -> int:
    request = DiffRequest(
        args.base,
        args.other,
        Tolerance(args.rtol, args.atol),
        force=args.force,
        python=args.python,
        reference=args.reference,
        standard=args.standard,
        loss_scale=args.loss_scale,
        table=args.table,
    )
    source = source_of(request)
    with claim(args.out, args.force, request.input_files()) as out:
        result, runs = source.compare(request, out)
        return output.finish(result, out, runs)
