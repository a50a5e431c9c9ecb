"""The public HTTP port: OpenAI's and Anthropic's APIs, status, metrics and the dashboard."""
