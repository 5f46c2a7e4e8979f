"""Trace calls of Paddle's API."""
