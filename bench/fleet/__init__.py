"""What limits a large cluster: `python -m bench.fleet`."""
