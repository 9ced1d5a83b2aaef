"""The driver interfaces, the pool entry, the checkout and the shared pool context."""
