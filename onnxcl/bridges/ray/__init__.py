"""Prediction and training on Ray's actors."""
