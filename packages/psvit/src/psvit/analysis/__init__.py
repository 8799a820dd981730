"""Looking inside a trained model: probes, attention maps, ablations and steering."""
