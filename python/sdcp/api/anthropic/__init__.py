"""Anthropic's Messages API, as a codec over the front end."""
