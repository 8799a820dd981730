"""Finding the secrets in records."""
