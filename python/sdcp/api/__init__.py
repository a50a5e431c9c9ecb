"""The public HTTP port: the OpenAI API, status, metrics and the dashboard."""
