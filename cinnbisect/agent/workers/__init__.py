"""Processes that the command starts, to have Paddle compute something."""
