"""`poolwarden audit`."""
