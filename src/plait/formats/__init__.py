"""One file a format: scan a file into blocks, decode a block."""
