"""Keras models as something to train."""
