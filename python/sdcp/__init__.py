"""LLM serving with draft and target models as separate services."""
