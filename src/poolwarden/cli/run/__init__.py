"""`poolwarden run`."""
