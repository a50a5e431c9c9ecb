"""The drafter: proposes tokens from a small model, from the text so far, or from user code."""
