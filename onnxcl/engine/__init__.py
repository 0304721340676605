"""Choosing, building and replaying plans, for inference and training alike."""
