"""Finds the application frame behind a call, and reads stacks."""
