"""Keep what ``run`` was asked, so that ``bisect OUT`` can launch the same script again.

A result from elsewhere is data, and must not choose what runs here. So the request is tied to the inode and
the change time of one of the result's files. The system sets both, and no copy or archive can carry them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from pathlib import Path

from cinnbisect.agent.common.eager_format import stamp_of
from cinnbisect.agent.common.sealed import write_atomically
from cinnbisect.formats.run_files import MARKER
from cinnbisect.jobs.request import Request
from cinnbisect.pipeline.out_dir import OutDir

_FILE = "request.json"


def save_request(request: Request, out: OutDir) -> None:
    # Of the environment, a result keeps only Paddle's flags and the choice of a card.
    variables = {n: v for n, v in os.environ.items() if n.startswith(("FLAGS_", "CUDA_VISIBLE_DEVICES"))}
    fields = dataclasses.asdict(request.replace(out=None, force=False))
    saved = {
        "identity": stamp_of(out.path / "base", MARKER),
        "directory": os.getcwd(),
        "variables": variables,
        "request": fields,
    }
    write_atomically(out.own(_FILE), json.dumps(saved, default=str, indent=2).encode())


def resume_request(out: Path) -> Request | None:
    """Return the request if this user's ``run`` made this very directory, and move to where it ran."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        saved = json.loads((out / _FILE).read_bytes())
        if (
            saved["identity"] == stamp_of(out / "base", MARKER)
            and (out / _FILE).lstat().st_uid == os.getuid()
        ):
            request = Request(**saved["request"] | {"script": Path(saved["request"]["script"])})
            os.chdir(saved["directory"])
            os.environ.update(saved["variables"] | dict(os.environ))
            return request
    return None
