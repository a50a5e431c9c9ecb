"""The places below shared memory where the objects of scopes are kept."""
