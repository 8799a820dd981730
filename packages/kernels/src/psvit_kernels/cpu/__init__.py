"""Attention as batched matrix products on chunks that fit in a CPU's cache."""
