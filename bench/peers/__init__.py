"""Other engines, each at the best settings that we could find for it."""
