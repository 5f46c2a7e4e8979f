"""Render a result for the terminal, JSON and HTML."""
