"""Using a device well: blocks, threads, norms and random streams."""
