"""PyTorch as a peer."""
