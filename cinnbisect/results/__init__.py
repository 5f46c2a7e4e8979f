"""Look inside what cinnbisect saved: the notebook API, and what ``show`` and the page read."""

from cinnbisect.results.api import Report, load

__all__ = ["Report", "load"]
