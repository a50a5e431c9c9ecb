"""The commit logs of a cluster, in etcd."""
