"""`poolwarden simulate`."""
