"""The errors that reach the user as one message."""


class CinnbisectError(Exception):
    """The base of every error that this package raises on purpose."""


class InputError(CinnbisectError):
    """Bad usage or unreadable input. The message names the file, the cause and what to try."""


class InconclusiveError(CinnbisectError):
    """The runs could not be compared, so they neither agree nor differ."""


class ReplayError(CinnbisectError):
    """Some ops could not be rerun. The group is then judged without replay."""
