"""The releases of Paddle that the agent supports. This must import on those that it does not."""

from __future__ import annotations

import paddle

from ..common.status import Refusal

OLDEST, NEWEST = (3, 0), (3, 3)


def release() -> tuple[int, int] | None:
    """A build from source calls itself 0.0.0, and is taken at its word by each hook's own check."""
    major, minor = (int(part) for part in paddle.__version__.split(".")[:2])
    return (major, minor) if major else None


def check_supported() -> None:
    if (release() or OLDEST) < OLDEST:
        raise Refusal(
            f"Paddle {paddle.__version__} is not supported, because it lacks PIR. Use 3.0 or later."
        )
    if not paddle.base.framework.use_pir_api():
        raise Refusal("the script runs without PIR, which cinnbisect needs. Remove FLAGS_enable_pir_api=0.")
