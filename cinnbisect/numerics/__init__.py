"""Compare tensors, and tell an error from rounding."""
