"""Tasks, their metrics and their baselines."""
