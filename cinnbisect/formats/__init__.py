"""Readers: the run directory, and one per foreign format."""
