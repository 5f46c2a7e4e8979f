"""What the command and the agent must agree on. Nothing here imports Paddle."""
