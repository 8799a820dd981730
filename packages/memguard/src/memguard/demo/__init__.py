"""The demo: one fine-tune that leaks, and the same one stopped in time."""
