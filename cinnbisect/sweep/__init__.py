"""Run many cases, and group their faults by cause."""
