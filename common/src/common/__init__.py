"""Plumbing that the packages share. Each links this folder in as its own `_common`."""

# The package that this copy belongs to, as messages, logs and stored files name it.
PACKAGE = __name__.partition(".")[0]
