"""TensorFlow Lite: a file is read and respelt for tf2onnx, and its interpreter gives the results to match."""
