"""The audit of a finished model."""
