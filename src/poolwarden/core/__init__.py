"""Pool policy as plain state machines, with no I/O, clock, lock or driver."""
