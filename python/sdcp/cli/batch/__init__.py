"""`sdcp batch`: answers a file in the JSONL of OpenAI's Batch API. See docs/commands.md."""
