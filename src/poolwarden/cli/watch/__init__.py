"""`poolwarden watch`."""
