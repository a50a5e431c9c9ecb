"""The router: admits requests, places sessions and recovers them. Never imports torch."""
