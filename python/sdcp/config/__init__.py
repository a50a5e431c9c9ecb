"""The configuration: its keys, and where their values come from."""
