"""Derives findings from samples of a server's sessions and from its clients' pool metrics."""
