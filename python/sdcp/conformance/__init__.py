"""A black-box checker of verifiers and drafters against the draft."""
