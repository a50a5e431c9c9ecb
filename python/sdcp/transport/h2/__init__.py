"""The HTTP/2 client and server."""
