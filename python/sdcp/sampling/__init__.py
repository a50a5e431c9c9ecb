"""From logits to tokens, for verifying and for drafting."""
