"""How strictly two tensors are compared, and how they differ."""

from cinnbisect.agent.common.compare import Comparison as Comparison
from cinnbisect.agent.common.compare import Element as Element
from cinnbisect.agent.common.compare import Tolerance as Tolerance
