"""The walk's logic, on fake programs."""

import msgspec
import numpy as np
from fakes import FAULTS, fake_base_run, fake_compiled_run, fake_fuse, fake_program, fake_replayer
from hypothesis import assume, example, given
from hypothesis import strategies as st

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.analysis.diff import diff_runs, walk_runs
from cinnbisect.analysis.verdict import conclude
from cinnbisect.analysis.walk.blame import DOUBTFUL, BlamingWalk
from cinnbisect.analysis.walk.value_map import MAX_CHAIN
from cinnbisect.model.graph import Graph, Node, Value
from cinnbisect.model.run import Call, Program, Run, RunInfo
from cinnbisect.model.tensor import ArrayTensor
from cinnbisect.numerics import rounding

seeds = st.integers(0, 10_000)
lengths = st.integers(2, 24)
kinds = st.sampled_from(sorted(FAULTS))


@given(seeds, lengths, st.booleans(), st.booleans())
def test_a_healthy_compiler_is_never_blamed(seed, length, replay, same_data):
    ops = fake_program(seed, length)
    compiled = fake_compiled_run(ops, *fake_fuse(ops, seed), data=(0, 1) if same_data else (2, 3))
    result = diff_runs(fake_base_run(ops, (0, 1)), compiled, replayer=fake_replayer if replay else None)
    assert result.findings == []
    # Without replay, runs on different data cannot be judged at all.
    assert result.verdict == ("match" if replay or same_data else "inconclusive")
    if result.verdict == "match":
        assert result.coverage.checked == result.coverage.groups


@given(seeds, lengths, seeds, kinds, st.booleans())
@example(18, 6, 0, "zero", True)  # the reader's op is repeated further on, and fits there too
@example(43, 15, 1, "garbage", True)  # the reader is linear, and fits with either sign
@example(5, 9, 1, "inverted", True)
def test_one_fault_is_named_exactly_and_once(seed, length, place, kind, same_data):
    ops = fake_program(seed, length)
    kernels, bodies = fake_fuse(ops, seed)
    guilty = place % len(bodies)
    compiled = fake_compiled_run(ops, kernels, bodies, {guilty: kind}, (0, 1) if same_data else (2, 3))
    (finding,) = diff_runs(fake_base_run(ops, (0, 1)), compiled, replayer=fake_replayer).findings
    assert (finding.kernels, finding.confirmed, finding.steps) == ([f"kernel{guilty}"], True, [0, 1])
    assert bodies[guilty][-1] + 1 in [source.line for source in finding.sources]


@given(seeds, lengths, seeds)
@example(5, 9, 1)  # a linear kernel hands the sign on, and the next one reads both values
def test_a_wrong_sign_is_never_blamed_on_its_reader_alone(seed, length, place):
    ops = fake_program(seed, length)
    kernels, bodies = fake_fuse(ops, seed)
    guilty = place % len(bodies)
    compiled = fake_compiled_run(ops, kernels, bodies, {guilty: "sign"})
    (finding,) = diff_runs(fake_base_run(ops), compiled, replayer=fake_replayer).findings
    assert f"kernel{guilty}" in finding.kernels


def test_a_term_that_is_rightly_zero_does_not_make_its_writer_a_suspect():
    nodes = [Node("grow", (0,), (2,)), Node("zero", (1,), (3,)), Node("add", (2, 3), (4,))]
    ends = [Value("float32", (24,))] * 5, {"input:0": 0, "input:1": 1}, {"output:0": 4}
    ops = Graph(nodes, *ends)
    kernels = Graph([Node("terms", (0, 1), (2, 3)), Node("sum", (2, 3), (4,))], *ends)
    compiled = fake_compiled_run(ops, kernels, [range(2), range(2, 3)], {1: "scale"})
    (finding,) = diff_runs(fake_base_run(ops), compiled, replayer=fake_replayer).findings
    assert finding.kernels == ["sum"]


@given(seeds, lengths, seeds, kinds)
def test_without_replay_a_fault_is_unconfirmed_and_among_the_kernels_named(seed, length, place, kind):
    ops = fake_program(seed, length)
    kernels, bodies = fake_fuse(ops, seed)
    guilty = place % len(bodies)
    (finding,) = diff_runs(
        fake_base_run(ops), fake_compiled_run(ops, kernels, bodies, {guilty: kind})
    ).findings
    assert not finding.confirmed
    assert f"kernel{guilty}" in finding.kernels


@given(seeds, st.integers(8, 24), seeds)
def test_two_faults_are_both_found(seed, length, place):
    ops = fake_program(seed, length)
    kernels, bodies = fake_fuse(ops, seed)
    first, last = place % len(bodies), len(bodies) - 1
    assume(first < last - 2)
    compiled = fake_compiled_run(ops, kernels, bodies, {first: "tail", last: "scale"})
    result = diff_runs(fake_base_run(ops), compiled, replayer=fake_replayer)
    named = [finding.kernels for finding in result.findings]
    if named == [[f"kernel{first}"]]:  # with no healthy reader, nothing shows what a wrong value stands for
        assert set(kernels.nodes[first].outputs) & set(kernels.nodes[last].inputs)
        assert last in [entry.group for entry in result.coverage.unchecked]
    else:
        assert named == [[f"kernel{first}"], [f"kernel{last}"]]


def test_a_fault_is_found_behind_more_kernels_than_are_checked_as_one():
    count = MAX_CHAIN + 6
    nodes = [Node("grow" if n == 0 else "add", (n + 1, 0)[: 1 + bool(n)], (n + 2,)) for n in range(count)]
    ends = [Value("float32", (24,))] * (count + 2), {"input:0": 0, "input:1": 1}, {"output:0": count + 1}
    ops = Graph(nodes, *ends)
    kernels = Graph([Node(f"kernel{n}", node.inputs, node.outputs) for n, node in enumerate(nodes)], *ends)
    compiled = fake_compiled_run(ops, kernels, [range(n, n + 1) for n in range(count)], {0: "tail"})
    (finding,) = diff_runs(fake_base_run(ops), compiled, replayer=fake_replayer).findings
    assert finding.kernels == ["kernel0"]


def test_a_long_chain_needs_no_recursion():
    count = 5000
    graph = Graph([Node("op", (n,), (n + 1,)) for n in range(count)], [Value("int64", ())] * (count + 1))
    graph.inputs = {"input:0": 0}
    runs = [
        Run(
            RunInfo(name),
            [
                Call(
                    Program("key", "", graph, graph),
                    {n: ArrayTensor(np.array(n + (n > at))) for n in range(count + 1)},
                )
            ],
        )
        for name, at in (("base", count), ("other", 4000))
    ]
    (finding,) = diff_runs(*runs).findings
    assert (finding.group, finding.inherited_by) == (4000, 999)


def test_runs_that_share_nothing_or_stop_short_are_no_match():
    ops = fake_program(1, 6)
    base, compiled = fake_base_run(ops, (0, 1)), fake_compiled_run(ops, *fake_fuse(ops, 1))
    assert "lacks the call of fake at step 1" in diff_runs(base, compiled, replayer=fake_replayer).reason
    compiled.calls[0].program.key = "another"
    assert "no program in common" in diff_runs(base, compiled, replayer=fake_replayer).reason
    assert diff_runs(base, Run(RunInfo("empty"))).verdict == "inconclusive"


def weigh(kernel, native, exact, wobble, step=1e-7):
    """``wobble`` is how far the fake ops' result moves when their inputs do."""
    kernel, native = (ArrayTensor(np.asarray(side, "float32")) for side in (kernel, native))
    signs = np.random.default_rng(0)

    def fake_replay(feeds, wide):
        moved = native.array() + wobble * signs.uniform(-1, 1, native.shape)
        return ArrayTensor(exact if wide else moved.astype("float32"))

    return rounding.Output(kernel, native, {}, fake_replay, step).weigh(Tolerance())


def test_float64_separates_noise_from_a_fault_and_says_which_side_is_wrong():
    jitter, ones = np.random.default_rng(0).standard_normal((3, 50)) * 1e-8, np.ones(50)
    assert weigh(5 * jitter[0], jitter[1], 0 * ones, jitter[2]) is None  # a gradient that should be zero
    assert weigh(1e4 * jitter[0], jitter[1], 0 * ones, jitter[2]).favours == "base"
    assert weigh(ones, 2 * ones, ones, jitter[2]).favours == "compiled"
    assert weigh(3 * ones, 2 * ones, ones, jitter[2]).favours == "neither"


def test_a_proof_never_favours_a_side_that_is_nan():
    ones, nans = np.ones(50), np.full(50, np.nan)
    assert weigh(ones, nans, nans, 0 * ones).favours == "neither"
    assert weigh(nans, ones, nans, 0 * ones).favours == "neither"


def test_the_rounding_of_a_mask_excuses_no_error_beside_it():
    exact = np.where(np.arange(50) % 2, -1e9, 1.0)
    assert weigh(exact + 1000 * (np.arange(50) == 0), exact, exact, exact * 2e-7).favours == "base"


def test_ops_whose_terms_cancel_inside_are_not_wrong_for_missing_float64():
    exact, jitter = np.ones(50), np.random.default_rng(0).standard_normal((2, 50)) * 4e-3
    assert weigh(*(exact + jitter), exact, 4e-3) is None
    assert (
        weigh(*(exact + jitter), exact, 0).favours == "neither"
    )  # the same error on other inputs is no rounding


def test_a_kernel_more_precise_than_half_precision_ops_is_no_fault():
    exact = np.random.default_rng(0).standard_normal(500)
    native, step = exact * (1 + np.linspace(-1, 1, 500) * 2**-7), 2.0**-7
    assert weigh(exact, native, exact, exact * step, step) is None


def test_a_difference_that_cannot_be_judged_is_no_match():
    ops = fake_program(3, 12)
    kernels, bodies = fake_fuse(ops, 3)
    lacking = fake_compiled_run(ops, kernels, bodies)
    del lacking.calls[0].tensors[ops.outputs["output:0"]]
    assert "lacks its output" in diff_runs(fake_base_run(ops), lacking, replayer=fake_replayer).reason

    drifted = fake_base_run(ops)
    tensors = drifted.calls[0].tensors
    tensors.update(
        {value: ArrayTensor(tensor.array() * np.float32(1.0008)) for value, tensor in tensors.items()}
    )
    tensors[13] = ArrayTensor(tensors[13].array() * np.float32(1.03))
    assert "for no known reason" in diff_runs(fake_base_run(ops), drifted).reason

    twice = fake_base_run(ops)
    twice.calls *= 2
    assert diff_runs(twice, fake_base_run(ops)).verdict == "inconclusive"


def test_a_doubt_with_no_finding_behind_it_is_no_match():
    def fake_walker(_, value_map):
        search = BlamingWalk(value_map)
        search.run()
        search.set_aside(value_map.alignment.units[-1:], "inherits", DOUBTFUL)
        return search

    ops = fake_program(3, 12)
    compiled = fake_compiled_run(ops, *fake_fuse(ops, 3))
    result = conclude(walk_runs(fake_base_run(ops), compiled, replayer=fake_replayer, walker=fake_walker))
    assert (result.verdict, DOUBTFUL.text in result.reason) == ("inconclusive", True)


def test_a_scratch_result_is_not_judged_and_its_reader_is_replayed_on_it():
    nodes = [Node("grow", (0,), (2,), scratch=(2,)), Node("mix", (2, 1), (3,))]
    ops = Graph(nodes, [Value("float32", (24,))] * 4, {"input:0": 0, "input:1": 1}, {"output:0": 3})
    kernels = Graph(
        [msgspec.structs.replace(n, op=i) for i, n in enumerate(nodes)], *msgspec.structs.astuple(ops)[1:4]
    )
    compiled = fake_compiled_run(ops, kernels, [[0], [1]], {0: "garbage"})
    assert diff_runs(fake_base_run(ops), compiled, replayer=fake_replayer).verdict == "match"
