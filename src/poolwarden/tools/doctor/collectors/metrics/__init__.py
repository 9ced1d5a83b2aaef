"""Reads clients' pool metrics from a URL or a saved file."""
