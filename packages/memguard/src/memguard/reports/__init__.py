"""Results as pages, files and terminal text."""
