"""Scenes to pixels, with the ground truth of what was drawn."""
