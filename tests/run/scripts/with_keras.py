"""Keras, which makes its step out of sight, inside `fit`."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np

X, Y = np.ones((64, 256), "float32"), np.ones((64, 10), "float32")


def make_model():
    dense = keras.layers.Dense
    model = keras.Sequential([keras.Input((256,)), dense(512, "relu"), dense(10)])
    model.compile("adam", "mse")
    return model


def build(devices):
    """What `fit` jits, and with what."""
    model = make_model()
    model.train_on_batch(X[:32], Y[:32])
    groups = model.trainable_variables, [], model.optimizer.variables, model.metrics_variables
    state = tuple([variable.value for variable in group] for group in groups)
    return jax.jit(model.train_step, donate_argnums=0), state, (X[:32], Y[:32])


if __name__ == "__main__":
    make_model().fit(X, Y, batch_size=32)
    raise AssertionError("the step ran")
