"""Models and sentences to vectors, through the cache."""
