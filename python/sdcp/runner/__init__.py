"""Runs an engine for a role: its thread, the scheduler, the prefix cache and KV transfer."""
