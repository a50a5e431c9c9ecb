"""HTTP/2 over mutual TLS between the roles."""
