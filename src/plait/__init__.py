"""Training batches from the files you have."""
