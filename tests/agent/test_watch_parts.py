"""The parts of the watch that need no running program."""

from types import SimpleNamespace

import numpy as np
import pytest

from cinnbisect.agent.common.settings import Settings
from cinnbisect.agent.recording import allowance
from cinnbisect.agent.watch.given import Given
from cinnbisect.agent.watch.log import MAX_POINTS, WatchLog
from cinnbisect.agent.watch.schedule import Schedule


def test_the_log_keeps_ranges_of_steps_and_the_worst_point_of_a_long_curve():
    log = WatchLog()
    for step in [*range(MAX_POINTS + 10), 5000]:
        log.add_call(step, sampled=False)
        log.add_point(step, 0.5 if step == 77 else 1e-7, None)
    assert log.steps == [(0, MAX_POINTS + 9), (5000, 5000)]
    assert len(log.curve) < MAX_POINTS
    assert max(log.curve, key=lambda point: point.error).step == 77


def test_the_way_to_a_late_step_is_sampled_ever_more_thinly_and_at_each_new_shape():
    schedule = Schedule()

    def wants(step, rows):
        return schedule.wants(step, "program", {"input:0": np.ones((rows, 2))})

    assert [step for step in range(30) if wants(step, 8)] == [0, 1, 2, 3, 5, 8, 12, 18, 27]
    assert [wants(30, 5), wants(31, 5)] == [True, False]


@pytest.mark.parametrize(("bounded", "last"), [(False, 13), (True, 4)])
def test_only_the_users_own_time_runs_while_the_script_loads_and_compiles(monkeypatch, bounded, last):
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(allowance, "time", SimpleNamespace(monotonic=lambda: clock.now))
    settings = Settings("", "", [[0, 2]], watch_steps=np.inf, watch_seconds=10, bounded=bounded)
    left, step = allowance.Allowance(settings), 3
    while left.admits(step):
        clock.now += 8  # loading
        with left.running():
            if step == 5:
                left.note_compiling()
                clock.now += 100
            clock.now += 1
        left.end_step(counts=True)
        step += 1
    assert step - 1 == last


def fake_captured(ops, kernels):
    def graph(nodes):
        return {"nodes": nodes, "values": [("float32", [2])] * 4}

    names = [node["name"] for node in ops]
    return SimpleNamespace(ops=graph(ops), kernels=graph(kernels), traced=names)


def node(name, kind, block="forward", **fields):
    return {"name": f"pd_op.{name}", "kind": kind, "block": block, "outputs": [0], **fields}


def test_collectives_and_draws_are_given_if_the_compiler_kept_them_in_any_order():
    ops = [node("all_reduce_", "collective"), node("dropout", "random"), node("dropout", "random")]
    kept = Given(fake_captured(ops, [ops[index] | {"op": index} for index in (0, 2, 1)]))
    assert (kept.ops, kept.redraws, kept.obstacle) == ({0, 1, 2}, False, "")
    fused = Given(fake_captured(ops, [ops[0] | {"op": 0}, node("kernel", "compute")]))
    assert (fused.ops, fused.redraws, fused.redraws_alike) == ({0}, True, False)


def test_a_collective_in_a_loop_cannot_be_given():
    ops = [node("all_reduce_", "collective", "forward/0.0")]
    assert (
        Given(fake_captured(ops, [ops[0] | {"op": 0}])).obstacle
        == "pd_op.all_reduce_ talks to other processes"
    )
