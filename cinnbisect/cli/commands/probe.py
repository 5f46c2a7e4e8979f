"""``cinnbisect probe``"""

from __future__ import annotations

import argparse

from cinnbisect.cli import output
from cinnbisect.jobs.request import Request
from cinnbisect.pipeline.out_dir import claim
from cinnbisect.probe.job import Options, probe
from cinnbisect.probe.reproducer import has_fault
from cinnbisect.probe.subject import DEFAULT_STEPS, open_subject
from cinnbisect.probe.tensor_table import parse_ids
from cinnbisect.runner.script import find_python


def run(args: argparse.Namespace) -> int:
    request = Request.of(args)
    subject = open_subject(request.script, request.inputs, request.seed or 0, request.shape)
    find_python(request.python)
    profile, base = request.profiles()
    options = Options(
        profile=profile,
        base=base,
        devices=args.devices,
        steps=request.steps_or(DEFAULT_STEPS),
        tensors=parse_ids(args.tensors, subject.model),
        predictor=not args.no_predictor,
        tolerance=request.tolerance,
        python=request.python,
        timeout=request.timeout or None,
        budget=request.budget_bytes,
    )
    with claim(request.out, request.force, request.input_files(subject.model.files)) as out:
        checked = probe(subject, options, out, output.progress)
        result = checked.result
        if not args.devices:  # both searches work on one device
            result.next_commands += request.next_commands(result, out.path, result.profile)
        if has_fault(out.path) and request.reduce_line(result, out.path) not in result.next_commands:
            result.next_commands.append(request.reduce_line(result, out.path))
        return output.finish(result, out, checked.runs, checked.rows)
