"""Run ONNX, Keras and TensorFlow models on any OpenCL device."""

__version__ = "0.1.0"
