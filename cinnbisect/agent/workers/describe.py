"""Tell ``cinnbisect doctor`` what this Paddle is."""

from __future__ import annotations

import json
from pathlib import Path

import paddle

from ..common.status import Refusal
from ..pir.versions import check_supported


def write(path: str) -> None:
    found = {"paddle": paddle.__version__, "device": paddle.get_device(), "unsupported": "", "no_cinn": ""}
    try:
        check_supported()
    except Refusal as refusal:
        found["unsupported"] = str(refusal)
    else:
        from ..programs.cinn import why_unavailable

        found["no_cinn"] = why_unavailable() or ""
    Path(path).write_text(json.dumps(found), "utf-8")
