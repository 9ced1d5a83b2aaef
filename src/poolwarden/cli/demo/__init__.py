"""`poolwarden demo`."""
