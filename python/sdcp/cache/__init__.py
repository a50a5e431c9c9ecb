"""The cache daemon, and the client through which a role reaches it."""
