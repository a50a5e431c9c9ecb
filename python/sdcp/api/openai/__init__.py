"""The OpenAI API, as a codec over the front end."""
