"""Models and sentences to activations, through the cache."""
