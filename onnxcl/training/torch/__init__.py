"""Training a PyTorch module. Nothing else in the Trainer imports torch."""
