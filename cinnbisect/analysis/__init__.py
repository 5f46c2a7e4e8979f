"""Align two runs, walk their groups and judge each."""
