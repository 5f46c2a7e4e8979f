"""Graphs, tensors, runs and results: types without I/O."""
