"""Find the stage, and the passes or op types, that bring a fault in."""
