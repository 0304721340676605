"""Exports for training: a function of its arguments and its variables, which has no state."""
