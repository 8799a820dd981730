"""A probe that is kept: its files, the model that it belongs to, and its uses."""
