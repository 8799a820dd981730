"""Fine-tuning with a stock Trainer, and the comparison of defences."""
