"""What is said of the kernels that a cure points to, on fake programs."""

from fakes import fake_base_run, fake_compiled_run, fake_fuse, fake_program, fake_replayer

from cinnbisect.agent.common.watch import CureTrials, Symptom
from cinnbisect.analysis.diff import diff_runs

OPS = fake_program(1, 8)
KERNELS, BODIES = fake_fuse(OPS, 1)  # five kernels, of which the last reads the third's output


def findings(faults):
    """Replacing all the faulty kernels cures the symptom."""
    compiled = fake_compiled_run(OPS, KERNELS, BODIES, faults)
    (call,) = compiled.calls
    call.symptom = Symptom(0, 0, "forward", "fake", "key", "output:0", call=0)
    call.cure, compiled.symptoms = CureTrials(True, minimal=list(faults)), [call.symptom]
    result = diff_runs(fake_base_run(OPS), compiled, replayer=fake_replayer)
    return [(*finding.kernels, finding.note) for finding in result.findings]


def test_a_slightly_wrong_kernel_is_said_to_pass_the_tolerance():
    assert findings({4: "slight"}) == [
        ("kernel4", "it is within the tolerance, but far less accurate than its ops")
    ]


def test_a_plainly_wrong_kernel_behind_another_is_not_said_to_pass_the_tolerance():
    assert findings({2: "tail", 4: "scale"}) == [("kernel2", ""), ("kernel4", "")]
