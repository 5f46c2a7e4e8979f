"""The main job for a saved inference model: a small driver stands in for the script."""
