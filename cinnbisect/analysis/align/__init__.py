"""Pair the calls, ops and values of two runs."""
