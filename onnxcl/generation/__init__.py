"""Text from a language model: its folder, its chat template, its KV cache and sampling."""
