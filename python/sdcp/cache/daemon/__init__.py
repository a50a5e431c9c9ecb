"""The cache daemon: its stores, and its gRPC and HTTP front ends."""
