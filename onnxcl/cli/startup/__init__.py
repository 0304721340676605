"""`onnxcl exec` puts this folder on PYTHONPATH, so anything else in it would hide a module of the user's."""
