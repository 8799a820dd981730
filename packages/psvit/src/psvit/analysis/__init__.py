"""Looking inside a trained model: probes, attention, and changes to its activations."""
