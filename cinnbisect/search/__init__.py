"""The searches: for the guilty stage and passes, and for the smallest program that still fails."""

__all__: list[str] = []
