"""One module a command: from paths to a result."""
