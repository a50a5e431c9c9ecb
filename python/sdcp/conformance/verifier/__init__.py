"""Checks of a verifier, with the checker as its router and drafters."""
