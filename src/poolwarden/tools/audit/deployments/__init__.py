"""Readers for the files that say what runs, with which environment, and how many times."""
