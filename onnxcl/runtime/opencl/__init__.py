"""The only code that calls OpenCL: devices, contexts, programs and launches."""
