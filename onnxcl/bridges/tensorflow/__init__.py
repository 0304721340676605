"""A device as part of a TensorFlow function or a Keras model."""
