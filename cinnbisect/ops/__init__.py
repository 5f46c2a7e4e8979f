"""Single operators and NaN/Inf logs. Paddle is imported only when a ``Tracer`` is made."""

from cinnbisect.nan_logs.compare import compare_accuracy
from cinnbisect.ops.tracer import Tracer

__all__ = ["Tracer", "compare_accuracy"]
