"""The project as users get it."""

import sys
import sysconfig

import pytest
from support import ROOT, report, run


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_runs_the_example_from_elsewhere(tmp_path, way):
    source = f"git+file://{ROOT}"
    if way == "wheel":
        assert run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT).returncode == 0
        (source,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", tmp_path / "env")
    done = run(tmp_path / "env/bin/pip", "install", source)
    assert done.returncode == 0, done.stderr
    # Paddle stays in this environment, as an engineer's own build would.
    example, path = ROOT / "examples" / "run_bert.sh", sysconfig.get_path("scripts")
    done = run(tmp_path / "env/bin/cinnbisect", "run", example, "--python", f"{path}/python", cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    assert report(tmp_path / "cinnbisect-runs" / "1")["findings"][0]["kernels"] == ["onednn_op.fc"]
    assert (tmp_path / "cinnbisect-runs" / "1" / "report.html").exists()
