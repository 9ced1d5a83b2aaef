"""Parsers for configuration file formats."""
