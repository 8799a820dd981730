"""Files and folders as clips."""
