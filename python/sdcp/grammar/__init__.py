"""Output that follows a grammar, through llguidance. Never imports torch."""
