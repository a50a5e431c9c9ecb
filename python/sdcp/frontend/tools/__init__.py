"""Tool calls: how tools are described to a model, and its calls enforced and parsed."""
