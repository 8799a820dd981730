"""The network. It knows nothing of files, losses or trainers."""
