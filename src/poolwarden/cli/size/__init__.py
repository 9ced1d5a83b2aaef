"""`poolwarden size`."""
