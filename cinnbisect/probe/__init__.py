"""The main job for a saved inference model: a small driver stands in for the script."""

from cinnbisect.probe.model_files import is_model
from cinnbisect.probe.subject import DEFAULT_STEPS, prepare

__all__ = ["DEFAULT_STEPS", "is_model", "prepare"]
