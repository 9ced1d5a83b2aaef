"""`poolwarden playground`."""
