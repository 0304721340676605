"""Checking an export against TensorFlow: the inputs that are drawn, what runs them, and the comparison."""
