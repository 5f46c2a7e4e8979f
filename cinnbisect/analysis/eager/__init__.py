"""Compare a ``to_static`` run with an eager one, line by line."""
