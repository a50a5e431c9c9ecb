"""The `sdcp` command. Each subcommand imports what it needs, so that `--help` is quick."""
