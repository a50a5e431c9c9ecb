"""The public front end: completions as text, the OpenAI API and the dashboard. No torch."""
