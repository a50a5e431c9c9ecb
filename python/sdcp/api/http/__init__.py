"""What every API on the public port shares: the server, keys, bodies and event streams."""
