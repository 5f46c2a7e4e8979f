"""A match needs every compiled call to be accounted for."""

import pytest
from fakes import fake_base_run, fake_program

from cinnbisect.agent.common.watch import Symptom, Watch
from cinnbisect.analysis.diff import walk_runs
from cinnbisect.analysis.ledger import account
from cinnbisect.analysis.verdict import conclude

OPS = fake_program(0, 4)
LATE = {
    "ending": "failed",
    "late_step": 5,
    "detail": "exit status 1",
    "excuse": "the base was stopped before",
}


def result_of(watch=None, due=1, base_info=(), info=(), **fields):
    """One call is recorded, and its groups agree."""
    base, other = fake_base_run(OPS), fake_base_run(OPS)
    other.watches, other.due_calls = [watch] if watch else [], due
    other.calls[0].watched = watch is not None
    for target, changes in ((base.info, base_info), (other.info, info), (other, fields)):
        for name, value in dict(changes).items():
            setattr(target, name, value)
    seen = walk_runs(base, other)
    account(seen, base, other, base_is_eager=False)
    return conclude(seen)


@pytest.mark.parametrize(
    ("fields", "verdict", "words"),
    [
        ({}, "match", ""),
        ({"watch": Watch(500, covered=500), "due": 500}, "match", ""),
        ({"watch": Watch(500, covered=0), "due": 500}, "inconclusive", "500 calls were not compared"),
        ({"watch": Watch(9, covered=8, unwatched={"it is odd": 1}), "due": 9}, "inconclusive", "it is odd"),
        (
            {"watch": Watch(9, unwatched={"as an earlier release wrote": 8}), "due": None},
            "inconclusive",
            "8 calls",
        ),
        ({"watch": Watch(1, covered=1, undecided="its copy raised")}, "inconclusive", "its copy raised"),
        ({"watch": Watch(1, covered=1, undecided="it raised MemoryError")}, "inconclusive", "smaller batch"),
        ({"due": 2}, "inconclusive", "1 call was not compared"),
        ({"lacks_a_watch": True}, "inconclusive", "watch.json"),
        ({"info": {"ending": "stopped", "bounded": True}}, "match", ""),
        ({"info": {"ending": "stopped", "bounded": False}}, "inconclusive", "stopped before its end"),
        ({"info": LATE}, "inconclusive", "exit status 1"),
        ({"info": LATE, "base_info": {"exit_status": 0}}, "crash", "exit status 1"),
        ({"info": LATE, "base_info": LATE | {"ending": "finished", "exit_status": 1}}, "match", ""),
        ({"base_info": LATE | {"ending": "finished", "exit_status": 1}}, "inconclusive", "only the base"),
        ({"eager_symptoms": [Symptom(7, 0, "forward", "f", "function:f", "output:0")]}, "mismatch", ""),
    ],
)
def test_a_match_is_earned(fields, verdict, words):
    result = result_of(**fields)
    assert (result.verdict, words in result.reason) == (verdict, True), result.reason


def test_a_watch_covers_no_call_across_two_builds():
    builds = {"base_info": {"paddle": "3.0.0"}, "info": {"paddle": "3.3.1"}}
    assert result_of(Watch(9, covered=9), 9, **builds).verdict == "inconclusive"
    assert result_of(Watch(1, covered=1), 1, **builds).verdict == "match"
