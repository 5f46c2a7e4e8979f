"""Tell the user's Python files from those of libraries, to find the source line behind an op."""

from __future__ import annotations

import functools
import linecache
import os
import sys
from typing import Any

AGENT = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
PLUGIN_MODULE = "_cinnbisect_plugin"  # the name under which a profile's compiler is loaded
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_LINE_CHARACTERS = 200  # of a source line that a run keeps


@functools.cache
def package_directory(name: str) -> str:
    """Return the directory of a package that is already imported."""
    return os.path.dirname(sys.modules[name].__file__ or "") + os.sep


def is_library_frame(file: str) -> bool:
    """Say whether a file is Paddle's, the agent's, or code that Python made, such as ``<string>``."""
    return file.startswith((package_directory("paddle"), AGENT, "<"))


def _is_standard(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and "-packages" not in file


def is_the_users(file: str) -> bool:
    """Installed packages other than Paddle and NumPy count as the user's, since models live in them."""
    return not (_is_standard(file) or is_library_frame(file) or file.startswith(package_directory("numpy")))


def called_by_the_plugin() -> bool:
    """Say whether a compiler plugin has made the current call, directly or through the standard library."""
    frame: Any = sys._getframe(1) if PLUGIN_MODULE in sys.modules else None
    while frame and ((file := frame.f_code.co_filename).startswith((AGENT, "<frozen")) or _is_standard(file)):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == PLUGIN_MODULE


@functools.cache
def path_in_package(file: str) -> str:
    """Return a file's path from the top of its package, or its bare name if it is in none."""
    for installed in ("/site-packages/", "/dist-packages/"):  # this holds on any machine
        if installed in file:
            return file.rpartition(installed)[2]
    top = os.path.dirname(file)
    while os.path.isabs(top) and top != os.path.dirname(top) and os.path.isfile(f"{top}/__init__.py"):
        top = os.path.dirname(top)
    return file[len(top) :].lstrip("/")


def library_directories() -> list[str]:
    """Return what the runner needs to find the user's line in a stack."""
    return [package_directory("paddle"), package_directory("numpy"), AGENT, _STANDARD_LIBRARY, "<"]


def source_at(file: str, line: int) -> dict[str, Any]:
    """Return the fields of ``cinnbisect.model.graph.Source``."""
    text = linecache.getline(file, line).strip()[:_LINE_CHARACTERS]
    return {"file": os.path.abspath(file), "line": line, "text": text}
