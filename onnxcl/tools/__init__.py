"""What a user asks of a device or a model: `check`, `tune` and the self-test."""
