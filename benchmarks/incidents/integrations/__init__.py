"""The same incidents through each drop-in integration, beside the native pool."""
