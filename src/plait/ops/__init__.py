"""One file for each op of a pipeline."""
