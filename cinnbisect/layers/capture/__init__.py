"""Hook into a live model of either framework."""
