"""Keywords from waveforms, through a mel spectrogram, with an optimizer of the program's own."""

import keras
import tensorflow as tf
from keras import layers, ops


class SignMomentum(keras.optimizers.Optimizer):
    def build(self, variables):
        super().build(variables)
        self.averages = [self.add_variable_from_reference(variable, "average") for variable in variables]

    def update_step(self, gradient, variable, learning_rate):
        average = self.averages[self._get_variable_index(variable)]
        self.assign(average, 0.8 * average + 0.2 * gradient)
        self.assign_sub(variable, learning_rate * ops.tanh(10 * average))


def build():
    model = keras.Sequential(
        [
            keras.Input((256,)),
            layers.MelSpectrogram(64, 32, num_mel_bins=6, sampling_rate=8000),
            layers.Rescaling(0.05),
            layers.Reshape((6, -1, 1)),
            layers.Conv2D(4, 3, activation="relu"),
            layers.GlobalMaxPooling2D(),
            layers.Dense(4, "softmax"),
        ]
    )
    model.compile(SignMomentum(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def dataset(rng):
    return tf.data.Dataset.from_tensor_slices(
        (rng.standard_normal((40, 256), "float32"), rng.integers(0, 4, 40))
    ).batch(8)
