"""Detects leaks, deadlocks, hung statements and exhaustion in a live pool."""
