"""Structured output: keeps generated tokens within a grammar, through llguidance."""
