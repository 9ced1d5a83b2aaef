"""Lexes, classifies and redacts SQL text."""
