"""One file a library. Each loader is a function of a Job and of settings that have defaults.

A loader does its one-off work (listing, indexing, converting) when called and returns an iterable of
batches that reads nothing until it is iterated, which is when the clock starts.
"""
