"""Training: the forward pass, the backward pass and the update of a model as one plan."""
