"""Profiles, and the processes that run under them."""
