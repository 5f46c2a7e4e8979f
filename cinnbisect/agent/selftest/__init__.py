"""What `cinnbisect doctor` runs: a small training script, and a compiler with a known fault."""
