"""Read, copy and edit programs through Paddle's private interface."""
