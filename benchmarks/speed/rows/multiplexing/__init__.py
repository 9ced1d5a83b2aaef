"""Idle holders, streams and leaks beside each stock pool, and the cost without contention."""
