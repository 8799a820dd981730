"""One module a job: from sentences or images to a result."""
