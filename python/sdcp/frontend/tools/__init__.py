"""Tool calls: how they are asked for, put to a model, enforced, and read from its text."""
