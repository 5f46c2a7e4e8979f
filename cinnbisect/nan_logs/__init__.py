"""Compare the logs that Paddle writes under ``FLAGS_check_nan_inf``."""
