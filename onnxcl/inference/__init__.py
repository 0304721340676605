"""`InferenceSession`, and the tools that read one."""
