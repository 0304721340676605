"""The loop of `fit`: epochs, callbacks, progress and history."""
