"""Messages, problems and log records of the draft. No I/O."""
