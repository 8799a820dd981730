"""Results to pages, figures and terminal text."""
