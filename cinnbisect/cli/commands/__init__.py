"""One module per command. Each has ``ORDER`` and ``register``, and imports its job only when run."""
