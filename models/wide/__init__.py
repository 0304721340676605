"""Networks for other tasks than classification, written in PyTorch. Only building or exporting one imports it."""
