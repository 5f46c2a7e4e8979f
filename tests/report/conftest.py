import functools
import json
import shlex
import shutil
from pathlib import Path

import pytest
from support import ACCURACY, SAMPLES, TESTS, cinnbisect

FAULTS, PREDICTOR = TESTS / "data" / "faults", TESTS / "data" / "reports" / "layout_sine_cse"
# Any other name is that of a directory of FAULTS, whose truth.json has the command.
COMMANDS = {
    "late": (ACCURACY / "symptoms" / "last_batch", "run model.py --profile profile.yaml"),
    "logs": (SAMPLES / "nan_inf", "diff pir_float32 pircast_float16"),
    "layers": (SAMPLES / "padiff", "diff torch_net paddle_net"),
    "predictor": (PREDICTOR, "probe model --inputs inputs.npz"),
    "bisect": (FAULTS / "crash_location", "bisect model.py --profile onednn"),
    "no_paddle": (FAULTS / "crash_location", "run one.py"),
}


@pytest.fixture(scope="session")
def mismatch(tmp_path_factory):
    """A real miscompile: group 1 of 4 gives four times what it should, at steps 0 and 1."""
    out = tmp_path_factory.mktemp("report") / "结果 1"
    done = cinnbisect("run", Path(__file__).with_name("scaled_model.py"), "--profile", "onednn", "--out", out)
    assert done.returncode == 1, done.stdout + done.stderr
    return out


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """Run a case once. Return its directory of results, and the terminal's answer."""

    @functools.cache
    def run(name, *options, **env):
        source, command = COMMANDS.get(name) or (FAULTS / name, "")
        command = command or json.loads((source / "truth.json").read_text())["command"].partition(" ")[2]
        case = shutil.copytree(source, tmp_path_factory.mktemp(name) / "case")
        shutil.copy(FAULTS / "kit.py", case)
        (case / "one.py").write_text("print(1)")
        done = cinnbisect(*shlex.split(command), *options, "--out", "out", cwd=case, env=env)
        assert done.returncode in (1, 125) and "Could not write" not in done.stderr, done.stdout + done.stderr
        return case / "out", done.stdout

    return run
