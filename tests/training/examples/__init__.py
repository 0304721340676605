"""Programs in the manner of keras.io's. Each has `build()`, a compiled model, and `dataset(rng)`, five batches."""
