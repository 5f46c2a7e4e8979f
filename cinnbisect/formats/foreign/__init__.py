"""Readers of the files that other tools write."""
