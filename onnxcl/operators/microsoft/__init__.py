"""The operators that onnxruntime defines, and that its optimiser, its quantiser and its model builder write."""
