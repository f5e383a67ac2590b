"""One file a step of a pipeline."""
