"""Equations of motion and their solvers. Nothing here knows of pixels or files."""
