"""Each modality to frames, and answers back from frames."""
