"""The probes and their scores. Nothing here knows of files or terminals."""
