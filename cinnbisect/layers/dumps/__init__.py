"""Write, find and read the dumps of a model."""
