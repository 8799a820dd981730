"""Files to sentences, vectors and images."""
