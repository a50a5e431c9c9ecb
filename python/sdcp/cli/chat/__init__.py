"""`sdcp chat`: a conversation in the terminal. See docs/commands.md."""
