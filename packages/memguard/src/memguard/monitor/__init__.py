"""The watch over a training run."""
