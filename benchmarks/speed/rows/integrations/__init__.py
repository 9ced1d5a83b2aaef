"""Each integration beside its stock pool."""
