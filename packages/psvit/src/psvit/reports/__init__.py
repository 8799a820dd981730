"""Pages, pictures and terminal text."""
