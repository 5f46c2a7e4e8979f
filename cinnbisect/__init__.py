"""Find the first wrong kernel group when a PaddlePaddle script goes wrong under a compiler."""

from typing import TYPE_CHECKING

from cinnbisect.model.errors import InputError

__version__ = "0.1.0"
__all__ = ["InputError", "Report", "load"]

if TYPE_CHECKING:
    from cinnbisect.report.load import Report, load
else:

    def __getattr__(name):
        """Import NumPy and networkx only on use, so that ``--help`` stays instant."""
        if name in __all__:
            from cinnbisect.report import load

            return getattr(load, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
