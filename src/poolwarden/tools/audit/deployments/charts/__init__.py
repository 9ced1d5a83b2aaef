"""Renders Helm charts, and keeps the file and line that each value came from."""
