"""The steps inside TensorFlow: a source is traced to a function, which is frozen to one graph."""
