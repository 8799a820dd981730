"""Data sets on disk: writing, reading and checking them."""
