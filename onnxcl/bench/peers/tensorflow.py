"""TensorFlow on the CPU: a training step, with XLA or without, and its own kernels for the core operators."""

import contextlib
from dataclasses import asdict
from functools import partial
from typing import Any

from onnxcl.bench.contest import fastest
from onnxcl.bench.contestant import Conditions, Contestant, Unavailable
from onnxcl.bench.machine import cpu_threads
from onnxcl.bench.training import stepping
from onnxcl.bench.workload import Workload
from onnxcl.converters.startup import quiet_tensorflow
from onnxcl.models.core_operators import CORE_OPERATORS
from onnxcl.models.untrained import FROM_KERAS, keras_model


def enter_training(workload: Workload, conditions: Conditions) -> list[Contestant]:
    if workload.name not in FROM_KERAS:
        raise Unavailable("this network has no Keras model")
    with quiet_tensorflow():
        tf, threads = _start(conditions)
        with tf.device("CPU"):
            return fastest(partial(_trainer, tf, workload, threads, uses_xla) for uses_xla in (False, True))


def enter_operator(workload: Workload, conditions: Conditions) -> list[Contestant]:
    with quiet_tensorflow():
        tf, threads = _start(conditions)
        with tf.device("CPU"):
            inputs = [tf.constant(x) for x in workload.feed.values()]

    def call() -> Any:
        with tf.device("CPU"):
            return CORE_OPERATORS[workload.name].apply(tf.raw_ops, *inputs)

    return [Contestant("tensorflow", "CPU", f"tf.raw_ops, {threads}", call, lambda: [x.numpy() for x in call()])]


def _start(conditions: Conditions) -> tuple[Any, str]:
    if conditions.device.kind != "cpu":
        raise Unavailable("it is measured only beside a CPU")
    import tensorflow as tf

    with contextlib.suppress(RuntimeError):  # it has started already, and the report says with how many
        tf.config.threading.set_intra_op_parallelism_threads(conditions.threads or cpu_threads(conditions.device))
    return tf, f"threads: {tf.config.threading.get_intra_op_parallelism_threads() or 'all'}"


def _trainer(tf: Any, workload: Workload, threads: str, uses_xla: bool) -> Contestant:
    import keras

    assert workload.optimizer is not None
    model = keras_model(workload.name, workload.model)
    optimizer = getattr(keras.optimizers, type(workload.optimizer).__name__)(**asdict(workload.optimizer))
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    optimizer.build(model.trainable_variables)
    # What `fit` runs, without the Python around it.
    function = tf.function(model.train_step, jit_compile=uses_xla)
    batch = tuple(map(tf.constant, workload.feed.values()))

    def step() -> Any:
        with tf.device("CPU"):
            model.reset_metrics()  # or the loss would be a running mean
            return function(batch)["loss"]

    return stepping("tensorflow", "CPU", f"jit_compile={uses_xla}, {threads}", step, 1)
