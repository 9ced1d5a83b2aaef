"""Connection and cursor proxies, and transaction blocks."""
