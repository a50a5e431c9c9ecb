"""Model scoring and its KV. Knows nothing of the protocol."""
