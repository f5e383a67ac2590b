"""The Loader: lanes to ranks, prefetching, state and batch formats."""
