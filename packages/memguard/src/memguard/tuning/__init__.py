"""Fine-tuning from the command line, and the comparison of defences."""
