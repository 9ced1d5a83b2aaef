"""`poolwarden doctor`."""
