"""Who does the work: decoded blocks, threads and worker processes. Nothing here bears on the order."""
