"""Keras models: their files, how they are called for inference, and which pixels they want."""
