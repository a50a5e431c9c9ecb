"""OpenAI's Responses API, with responses that are stored or run in the background."""
