"""Every failure that onnxcl reports. A message says what went wrong, where, and what to do."""


class Error(Exception):
    """The base of all of onnxcl's errors."""


class ModelError(Error):
    """The model cannot be read, or breaks the ONNX specification."""


class UnsupportedError(Error):
    """The model is valid, but asks for something that onnxcl or the device cannot do."""


class InputError(Error):
    """An argument or an input does not fit the model."""


class DeviceError(Error):
    """There is no usable OpenCL device, or the driver failed."""


class ConversionError(Error):
    """A TensorFlow or Keras model could not be exported to ONNX."""


class TrainingError(Error):
    """The loss or the weights have stopped being finite."""


class FallbackWarning(UserWarning):
    """Some of a model's operators run on the CPU instead of the OpenCL device."""
