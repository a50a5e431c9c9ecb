"""Checks of a drafter, with the checker as its router and verifier."""
