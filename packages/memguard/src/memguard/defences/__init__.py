"""Changes to the training loss that keep a model from memorising."""
