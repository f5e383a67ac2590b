"""Local and remote files behind one interface, atomic writes, retries, and the disk cache."""
