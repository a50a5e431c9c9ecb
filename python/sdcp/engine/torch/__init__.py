"""The paths that score with torch."""
