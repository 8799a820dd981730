"""Tracking in a search window: the tracker's loop, and the clips that train it."""
