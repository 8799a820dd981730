"""Scores of predicted frames. Nothing here reads or writes a file."""
