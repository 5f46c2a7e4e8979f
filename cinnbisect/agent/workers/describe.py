"""Tell ``cinnbisect doctor`` what this Paddle is."""

from __future__ import annotations

import json
import platform
from pathlib import Path

import paddle

from ..common.status import Refusal
from ..pir.versions import check_supported


def write(path: str) -> None:
    cards = range(paddle.device.cuda.device_count() if paddle.get_device().startswith("gpu") else 0)
    found = {
        "paddle": paddle.__version__,
        "commit": paddle.version.commit,
        "python": platform.python_version(),
        "device": paddle.get_device(),
        "cuda": str(paddle.version.cuda()) if cards else "",
        "cards": [paddle.device.cuda.get_device_name(card) for card in cards],
        "unsupported": "",
        "no_cinn": "",
    }
    try:
        check_supported()
    except Refusal as refusal:
        found["unsupported"] = str(refusal)
    else:
        from ..programs.cinn import why_unavailable

        found["no_cinn"] = why_unavailable() or ""
    Path(path).write_text(json.dumps(found), "utf-8")
