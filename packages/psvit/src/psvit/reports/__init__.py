"""Pages and terminal text."""
