"""What the three roles have in common as services."""
