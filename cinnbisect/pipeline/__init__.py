"""Record, diff and report, joined up for the jobs above to share."""
