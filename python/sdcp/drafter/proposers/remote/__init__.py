"""Drafts from an OpenAI-compatible completions server, which is trusted with nothing."""
