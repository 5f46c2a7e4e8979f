"""Compare files of Paddle tensors, and the directories of PaDiff's ``cinn_diff``."""
