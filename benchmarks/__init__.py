"""plait beside its peers and the machine's ceilings. docs/performance.md gives the method."""
