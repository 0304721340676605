"""Tensor files, images and labels, made to fit a model."""
