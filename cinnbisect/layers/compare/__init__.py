"""Judge one step of two models."""
