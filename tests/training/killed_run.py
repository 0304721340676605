"""A run for `test_checkpoints` to kill. It prints a line at each step, so that a kill lands while it trains."""

import sys

import numpy as np

import onnxcl
from tests.training.small_models import new_trainer, points


class Talk(onnxcl.Callback):
    def on_train_batch_begin(self, batch, logs):
        print(flush=True)


def run(checkpoint, *more):
    trainer = new_trainer(dropout=0.3)
    callbacks = [
        onnxcl.ReduceLROnPlateau(patience=1, factor=0.7, min_delta=0.05),
        onnxcl.EarlyStopping(patience=99, restore_best_weights=True),
        *more,
    ]
    options = {"checkpoint": checkpoint, "checkpoint_seconds": 0, "validation_split": 0.2, "verbose": 0}
    return trainer, trainer.fit(*points(), batch_size=12, epochs=30, callbacks=callbacks, **options)


if __name__ == "__main__":
    np.savez(sys.argv[2], **run(sys.argv[1], Talk())[0].weights())
