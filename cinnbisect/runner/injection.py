"""Get the agent into each Python that a script starts.

It travels on ``PYTHONPATH``, and many launchers replace that variable. So a launcher finds small
wrappers under the names of Python on its ``PATH``, which put the agent back. One that also activates an
environment, or names its Python by path, passes the wrappers by; under bash a trap then does the same.
"""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from cinnbisect.runner.entry_points import BOOT

_NAMES = ("python", "python3", *(f"python3.{minor}" for minor in range(9, 20)))

_RESTORE = """case ":${{PYTHONPATH-}}:" in
  *:{boot}:*) ;;
  *) export PYTHONPATH={boot}"${{PYTHONPATH:+:$PYTHONPATH}}" ;;
esac"""
# The wrapper takes itself off PATH, and so finds the Python that the script would have found.
_WRAPPER = """#!/bin/sh
{restore}
rest=":$PATH:"
while case "$rest" in *:{here}:*) true ;; *) false ;; esac; do
  before=${{rest%%:{here}:*}} after=${{rest#*:{here}:}}
  rest=$before:$after
done
rest=${{rest#:}}
PATH=${{rest%:}}
exec {name} "$@"
"""
# It runs before each command. Passing `$_` keeps that variable, and the redirection keeps `set -x` quiet.
_TRAP = """{chained}
_cinnbisect_restore() {{
{restore}
}}
set -o functrace
trap '{{ _cinnbisect_restore "$_"; }} 2>/dev/null' DEBUG
"""


def inject(env: dict[str, str], command: Sequence[str], scratch: Path) -> dict[str, str]:
    env = env | {"PYTHONPATH": os.pathsep.join(filter(None, [str(BOOT), env.get("PYTHONPATH")]))}
    if Path(command[0]).name.startswith("python"):
        return env
    restore = _RESTORE.format(boot=shlex.quote(str(BOOT)))
    wrappers, path = scratch / "bin", env.get("PATH", os.defpath)
    wrappers.mkdir()
    for name in (name for name in _NAMES if shutil.which(name, path=path)):
        text = _WRAPPER.format(restore=restore, here=shlex.quote(str(wrappers)), name=name)
        (wrappers / name).write_bytes(os.fsencode(text))
        (wrappers / name).chmod(0o700)
    env["PATH"] = os.pathsep.join([str(wrappers), path])
    chained = f". {shlex.quote(env['BASH_ENV'])}" if env.get("BASH_ENV") else ""
    (scratch / "bash_env").write_bytes(os.fsencode(_TRAP.format(chained=chained, restore=restore)))
    return env | {"BASH_ENV": str(scratch / "bash_env")}
