"""Say what a Paddle build supports, and test the capture on it."""
