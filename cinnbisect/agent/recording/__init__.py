"""Count steps, choose the calls to record, and write the run directory."""
