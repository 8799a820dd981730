"""The probes, their controls and their baselines: tensors in, scores out."""
