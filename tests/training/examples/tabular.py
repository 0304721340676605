"""A wide and deep model of a table with numbers, codes and words."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops


def build():
    age, city, job, children = (
        keras.Input((1,), name=name, dtype=dtype)
        for name, dtype in [("age", "float32"), ("city", "string"), ("job", "int64"), ("children", "int64")]
    )
    wide = layers.concatenate(
        [
            layers.StringLookup(vocabulary=["Oslo", "Lima"], output_mode="one_hot")(city),
            layers.CategoryEncoding(4, "multi_hot")(children),
            layers.HashedCrossing(8, output_mode="one_hot")((city, job)),
        ]
    )
    jobs = layers.Flatten()(layers.Embedding(4, 3)(layers.IntegerLookup(vocabulary=[110, 220, 330])(job)))
    deep = layers.Dense(8, "relu", kernel_constraint=keras.constraints.MaxNorm(0.5))(
        layers.concatenate([layers.Normalization(mean=40, variance=100)(age), jobs])
    )
    inputs = {"age": age, "city": city, "job": job, "children": children}
    model = keras.Model(inputs, layers.Dense(1, "sigmoid")(layers.concatenate([ops.cast(wide, "float32"), deep])))
    model.compile(keras.optimizers.SGD(0.2), "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])
    return model


def dataset(rng):
    table = {
        "age": np.float32(rng.normal(40, 10, 40)),
        "city": rng.choice(["Oslo", "Lima", "Pune"], 40),
        "job": rng.choice([110, 220, 330, 440], 40),
        "children": rng.integers(0, 4, 40),
    }
    return tf.data.Dataset.from_tensor_slices((table, rng.integers(0, 2, 40))).batch(8)
