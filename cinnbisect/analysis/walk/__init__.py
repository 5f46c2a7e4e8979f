"""Visit one call's groups in order, and find those that make an error."""
