"""`python -m sdcp`."""

from sdcp.cli.main import main

main()
