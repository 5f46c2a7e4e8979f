"""Every command and flag. Nothing heavy is imported here, so that ``--help`` is instant.

Each command names its handler as ``MODULE:FUNCTION`` in ``commands/``, which is imported once chosen.
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any

from cinnbisect import __version__
from cinnbisect.runner.cases import script_of

Parser = argparse.ArgumentParser

_EPILOG = """\
example:
  cinnbisect run run_bert.sh

exit status: 0 match, 1 mismatch or crash, 2 bad usage or input, 125 inconclusive"""


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cinnbisect",
        description="Find the first wrong kernel group when a Paddle script goes wrong under a compiler.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"cinnbisect {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add in (_run, _record, _diff, _bisect, _reduce, _show, _probe, _sweep, _ops, _doctor):
        add(subparsers)
    return parser


def options_of(command: str) -> set[str]:
    """Return the options that a command takes, by the names of their attributes."""
    return set(vars(build_parser().parse_args([command, "SCRIPT"])))


def _run(subparsers: Any) -> None:
    summary = "run a script without and with the compiler, and name the first wrong group"
    example = (
        "cinnbisect run run_bert.sh\ncinnbisect run train.py --profile onednn --steps 0-2,100 -- --batch 8"
    )
    parser = _add_command(subparsers, "run", summary, example, "run:run")
    _add_script(parser)
    parser.add_argument(
        "--base-python", metavar="PYTHON", help="run the base on another build of Paddle (default: --python)"
    )
    _add_tolerance(parser)


def _record(subparsers: Any) -> None:
    example = (
        "cinnbisect record run_bert.sh --profile onednn --as-base --out base\n"
        "cinnbisect record run_bert.sh --profile onednn --out onednn"
    )
    parser = _add_command(subparsers, "record", "record one run, for a later diff", example, "record:run")
    _add_script(parser, base=False)
    parser.add_argument("--as-base", action="store_true", help="record the profile's base, as `run` would")
    parser.add_argument(
        "--node", help="this machine's name, where several record into one --out (default: its rank)"
    )


def _diff(subparsers: Any) -> None:
    summary = "compare two saved runs, layer dumps, replays of API calls or NaN/Inf logs"
    example = (
        "cinnbisect diff base/ cinn/ --rtol 1e-3\n"
        "cinnbisect diff cpu/float16 gpu/float16 --reference cpu/float64\n"
        "cinnbisect diff fp32_logs/ fp16_logs/ --loss-scale 1024"
    )
    parser = _add_command(subparsers, "diff", summary, example, "diff:run")
    parser.add_argument("base", type=Path, metavar="BASE", help="the reference")
    parser.add_argument("other", type=Path, metavar="OTHER", help="the run to judge")
    _add_tolerance(parser)
    _add_python(parser)
    _add_out(parser)
    replays = parser.add_argument_group("replays of API calls")
    replays.add_argument(
        "--reference",
        type=Path,
        metavar="REPLAY",
        help="a more exact replay, against which both are measured",
    )
    replays.add_argument("--standard", choices=("default", "apex"), help="whose rules grade the calls")
    logs = parser.add_argument_group("NaN/Inf logs")
    logs.add_argument(
        "--loss-scale", type=_non_negative, metavar="N", help="OTHER's gradients are N times BASE's"
    )
    logs.add_argument(
        "--table", type=Path, metavar="FILE", help="the .csv or .xlsx for all rows (default: OUT/tensors.csv)"
    )


def _bisect(subparsers: Any) -> None:
    summary = "find the stage, and the passes or op types, that bring a fault in"
    example = (
        "cinnbisect bisect cinnbisect-runs/1   # in place of SCRIPT, the result of an earlier run\n"
        "cinnbisect bisect train.py --profile onednn --out search   # the same line resumes it\n"
        "cinnbisect bisect inference.json --inputs inputs.npz"
    )
    parser = _add_command(subparsers, "bisect", summary, example, "bisect:run")
    _add_script(parser)
    _add_tolerance(parser)
    model = parser.add_argument_group("where SCRIPT is a saved model, as for probe")
    model.add_argument("--inputs", type=Path, metavar="FILE.npz", help="an array for each input, by name")
    model.add_argument("--seed", type=int, help="for generated inputs (default: 0)")
    model.add_argument(
        "--shape", action="append", default=[], metavar="NAME=SIZES", help="of one generated input"
    )


def _reduce(subparsers: Any) -> None:
    summary = "write a small standalone script that shows the first fault of a result"
    example = "cinnbisect reduce cinnbisect-runs/1\npython cinnbisect-runs/1/repro/repro.py"
    parser = _add_command(subparsers, "reduce", summary, example, "reduce:run")
    parser.add_argument("out", type=Path, metavar="OUT", help="what run, diff, bisect or probe wrote")
    parser.add_argument(
        "--profile", help="the compiler to use (default: the run's; a plugin must be named here)"
    )
    parser.add_argument(
        "--timeout", type=_non_negative, metavar="SECONDS", help="the time limit of each trial"
    )
    _add_python(parser)
    parser.add_argument("--force", action="store_true", help="replace an earlier OUT/repro")
    parser.add_argument(
        "--trust", action="store_true", help="run the Python code in an eager run that was made elsewhere"
    )


EXPORTS = {
    "npz": "write the tensors of GROUP, from both runs",
    "csv": "write the table of groups, for a spreadsheet",
    "dot": "write the graph of groups, for Graphviz",
    "graphml": "write the graph of groups as GraphML",
}
_SHOW = """\
cinnbisect show cinnbisect-runs/1 --status wrong
cinnbisect show cinnbisect-runs/1 17 --npz group17.npz
cinnbisect show dumps/fusion_op_programs.py"""


def _show(subparsers: Any) -> None:
    summary = "list the groups of a result, a run or a CINN dump, or look at one"
    parser = _add_command(subparsers, "show", summary, _SHOW, "show:run")
    parser.add_argument(
        "path", type=Path, metavar="PATH", help="an --out directory, a run, a CINN dump, or a NaN/Inf log"
    )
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
    for name, text in EXPORTS.items():
        parser.add_argument(f"--{name}", type=Path, metavar="FILE", help=text)
    parser.add_argument("--force", action="store_true", help="let an export replace an existing file")


def _probe(subparsers: Any) -> None:
    summary = "name the first wrong group of a saved inference model, and check Paddle Inference on it"
    example = (
        "cinnbisect probe inference.json --inputs inputs.npz\n"
        "cinnbisect probe PP-OCRv5_mobile_rec --shape x=1,3,48,320 --tensors 412 415-420"
    )
    parser = _add_command(subparsers, "probe", summary, example, "probe:run")
    parser.add_argument(
        "script", type=Path, metavar="MODEL", help="the .json file, its prefix or its directory"
    )
    parser.add_argument("--inputs", type=Path, metavar="FILE.npz", help="an array for each input, by name")
    parser.add_argument("--seed", type=int, help="for generated inputs (default: 0)")
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="NAME=SIZES",
        help="of one generated input, as in x=1,3,48,320 (default: an open batch is 2, other open sizes 64)",
    )
    parser.add_argument(
        "--tensors",
        nargs="+",
        action="extend",
        default=[],
        metavar="ID",
        help="compare the values with these ids in the JSON, as in 12 15-20",
    )
    _add_profiles(parser)
    parser.add_argument(
        "--devices",
        nargs=2,
        default=[],
        metavar=("BASE", "OTHER"),
        help="compare two devices, as in cpu gpu; no compiler runs unless --profile names one",
    )
    parser.add_argument("--steps", help="the calls of the model to record, from 0, as in 0-2 (default: 0)")
    parser.add_argument("--no-predictor", action="store_true", help="do not check paddle.inference")
    _add_tolerance(parser)
    _add_limits(parser)
    _add_python(parser)
    _add_out(parser)


_SWEEP = """\
cinnbisect sweep models/ tests/ --jobs 4 --out tonight   # the same line resumes it
cinnbisect sweep paddle_samples/ --profile prim --train --baseline yesterday"""


def _sweep(subparsers: Any) -> None:
    summary = "run many cases, group their faults by cause, and write a reproducer for each cause"
    parser = _add_command(subparsers, "sweep", summary, _SWEEP, "sweep:run")
    parser.add_argument(
        "paths",
        type=Path,
        nargs="+",
        metavar="PATH",
        help="scripts, unit tests, saved models, GraphNet samples, LayerCase files, or directories of them",
    )
    _add_profiles(parser)
    _add_train(parser)
    parser.add_argument(
        "--baseline", type=Path, metavar="OLD", help="an earlier sweep; only causes that it lacks then fail"
    )
    parser.add_argument("--no-reduce", action="store_true", help="name the causes, but write no reproducers")
    _add_range(parser)
    _add_tolerance(parser)
    _add_python(parser)
    _add_out(parser)
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--jobs", type=_positive, default=1, metavar="N", help="cases to run side by side, each with a card"
    )
    where.add_argument("--scheduler", metavar="ADDRESS", help="run the cases on this Dask cluster")
    _add_limits(parser, "the time limit of each launch (default: 600)")
    parser.add_argument(
        "--case-timeout",
        type=_non_negative,
        metavar="SECONDS",
        help="the time limit of each case, with its searches (default: 6 times --timeout)",
    )
    parser.add_argument(
        "--memory", metavar="SIZE", help="each case's limit (default: 80%% of the machine's, over --jobs)"
    )


_TRACE = "cinnbisect ops trace train.py --out trace"
_REPLAY = "cinnbisect ops replay trace --dtype float64,float32 --out replay"


def _ops(subparsers: Any) -> None:
    summary = "trace API calls, and replay them at other precisions or on other devices"
    example = f"{_TRACE}\n{_REPLAY}\ncinnbisect diff replay/float64 replay/float32"
    jobs = _add_command(subparsers, "ops", summary, example, "ops:trace").add_subparsers(
        metavar="JOB", required=True
    )
    _add_trace(_add_command(jobs, "trace", "record the Paddle API calls of a script", _TRACE, "ops:trace"))
    _add_replay(
        _add_command(jobs, "replay", "rerun traced calls, forward and backward", _REPLAY, "ops:replay")
    )


def _add_trace(parser: Parser) -> None:
    parser.add_argument(
        "script",
        type=Path,
        metavar="SCRIPT",
        help="a shell script, .py file or executable; its own arguments follow --",
    )
    parser.set_defaults(script_args=[])
    parser.add_argument(
        "--steps", help="the steps to trace, counted from 0, as in 500 or 0-2,100 (default: 0)"
    )
    parser.add_argument(
        "--config", type=Path, help="a YAML file with PaddleAPEX's keys (default: $APEX_CONFIG_PATH)"
    )
    parser.add_argument(
        "--statistics", action="store_true", help="keep each tensor's statistics, not its data"
    )
    parser.add_argument(
        "--keep-duplicates", action="store_true", help="keep calls that repeat an earlier one"
    )
    _add_limits(parser)
    _add_python(parser)
    _add_out(parser)


def _add_replay(parser: Parser) -> None:
    parser.add_argument("trace", type=Path, metavar="TRACE", help="a trace of cinnbisect's or PaddleAPEX's")
    parser.add_argument("--device", default="cpu", help="as in cpu, gpu:1 or npu (default: cpu)")
    parser.add_argument(
        "--dtype",
        default="recorded",
        help="any of float64, float32, float16, bfloat16, with commas (default: as recorded)",
    )
    parser.add_argument(
        "--op", action="append", default=[], help="only this API or call, as in softmax or 'paddle.add*3'"
    )
    parser.add_argument(
        "--round-to", metavar="DTYPE", help="first round the inputs to this dtype, to test it on equal terms"
    )
    parser.add_argument(
        "--statistics", action="store_true", help="draw the floating inputs even where there is real data"
    )
    parser.add_argument(
        "--real", type=Path, metavar="DIR", help="where PaddleAPEX put the real data, if elsewhere"
    )
    parser.add_argument(
        "--repeat", type=_count, default=10, metavar="N", help="timed runs of each call (default: 10)"
    )
    parser.add_argument(
        "--timeout",
        type=_non_negative,
        default=300,
        metavar="SECONDS",
        help="the time limit of each call (default: 300)",
    )
    _add_python(parser)
    _add_out(parser)


def _doctor(subparsers: Any) -> None:
    summary = "say what this Paddle build supports, and test cinnbisect on it"
    parser = _add_command(
        subparsers, "doctor", summary, "cinnbisect doctor --python venv/bin/python", "doctor:run"
    )
    _add_python(parser)
    _add_out(parser)


def _add_command(subparsers: Any, name: str, summary: str, example: str, handler: str) -> Parser:
    parser: Parser = subparsers.add_parser(
        name,
        help=summary,
        description=summary[0].upper() + summary[1:] + ".",
        epilog="example:\n" + "\n".join(f"  {line}" for line in example.splitlines()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(handler=handler)
    return parser


def _non_negative(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of zero or more")
    return number


def _add_out(parser: Parser) -> None:
    parser.add_argument(
        "--out", type=Path, help="where to write (default: a new directory under cinnbisect-runs/)"
    )
    parser.add_argument("--force", action="store_true", help="replace an earlier result in --out")


def _add_tolerance(parser: Parser) -> None:
    parser.add_argument(
        "--rtol", type=_non_negative, help="relative tolerance (default by dtype: 1e-3 for float32)"
    )
    parser.add_argument(
        "--atol", type=_non_negative, help="absolute tolerance (default: rtol times the base's RMS)"
    )


def _add_python(parser: Parser) -> None:
    parser.add_argument("--python", help="the interpreter that has Paddle (default: the one on PATH)")


def _add_profiles(parser: Parser, base: bool = True) -> None:
    parser.add_argument(
        "--profile",
        help="cinn, cinn-unfused, onednn, prim, static, eager or a YAML file "
        "(default: cinn if it can run, else onednn)",
    )
    if base:
        parser.add_argument(
            "--base", help="the reference's profile (default: what --profile names as its base)"
        )


def _count(text: str) -> int:
    if not (text.isascii() and text.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of zero or more")
    return int(text)


def _positive(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of one or more")
    return int(text)


def _add_limits(parser: Parser, timeout: str = "the time limit of each launch") -> None:
    parser.add_argument("--timeout", type=_non_negative, metavar="SECONDS", help=timeout)
    parser.add_argument(
        "--budget", metavar="SIZE", help="disk to use, as in 300MB (default: 10GB, or half of what is free)"
    )


def _add_train(parser: Parser) -> None:
    parser.add_argument(
        "--train", action="store_true", help="add the backward pass to a GraphNet sample or a LayerCase file"
    )


def _add_script(parser: Parser, base: bool = True) -> None:
    parser.add_argument(
        "script",
        type=lambda text: script_of(Path(text)),
        metavar="SCRIPT",
        help="a shell script, .py file or executable, whose own arguments follow --; or a file of unit "
        "tests, a GraphNet sample or a LayerCase file",
    )
    parser.set_defaults(script_args=[])
    _add_profiles(parser, base)
    _add_train(parser)
    parser.add_argument(
        "--to-static", metavar="CLASS", help="a layer class to compile, if the script never calls to_static"
    )
    _add_range(parser)
    _add_limits(parser)
    _add_python(parser)
    _add_out(parser)


def _add_range(parser: Parser) -> None:
    parser.add_argument(
        "--steps", help="the steps to record, counted from 0, as in 500 or 0-2,100 (default: 0-2)"
    )
    parser.add_argument(
        "--watch",
        metavar="LENGTH",
        help="go on checking each call's results after those steps: for a number of steps, a time such as "
        "5m, all or 0 (default: 60s, or 0 with --steps)",
    )
