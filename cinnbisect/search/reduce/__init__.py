"""Shrink a fault to a standalone script."""
