"""Forecasting a series with dilated convolutions and an LSTM."""

import keras
import numpy as np
from keras import layers


def build():
    model = keras.Sequential(
        [
            keras.Input((12, 2)),
            layers.Conv1D(6, 2, padding="causal", dilation_rate=2, activation="relu"),
            layers.LSTM(6),
            layers.Dense(1),
        ]
    )
    model.compile(keras.optimizers.Lion(1e-3), keras.losses.Huber(), metrics=["mae"])
    return model


def dataset(rng):
    series = np.float32(np.sin(np.arange(52)[:, None] / [3, 7]) + rng.normal(0, 0.1, (52, 2)))
    return keras.utils.timeseries_dataset_from_array(series[:-1], series[12:, 0], 12, batch_size=8)
