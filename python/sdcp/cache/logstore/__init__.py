"""Where commit logs are kept: in SQLite or in etcd."""
