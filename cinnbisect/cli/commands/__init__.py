"""One module of handlers per command, imported only when it is chosen. The flags are in ``parsers``."""
