"""Storage below shared memory for the objects of scopes, such as KV: disk, Redis, peers and S3."""
