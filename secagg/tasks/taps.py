"""Every unit's gradient from one backward pass, for dense and recurrent layers.

A weight's gradient is the product of its layer's inputs and the errors that come back to the
layer's outputs. So the model is cloned with layers that note both, and the products are taken for
all units at once. The model itself is not defined again.
"""

import math
from collections import defaultdict
from functools import partial
from typing import Any

import keras
import tensorflow as tf
from keras import layers
from tensorflow.compiler.tf2xla.python import xla

# Layers without weights that never let one row of a batch touch another.
_ROW_BY_ROW = (
    *(layers.InputLayer, layers.Activation, layers.ReLU, layers.Dropout, layers.Add),
    *(layers.Flatten, layers.Reshape, layers.Permute, layers.Cropping1D, layers.Concatenate),
)


def can_tap(model: keras.Model) -> bool:
    is_graph = isinstance(model, keras.Sequential | keras.Function)
    return is_graph and all(
        map(_can_tap_layer, model.operations if isinstance(model, keras.Function) else model.layers)
    )


def _can_tap_layer(layer: Any) -> bool:
    # Exact types: a subclass may compute anything.
    if type(layer) is layers.Bidirectional:
        halves = (layer.forward_layer, layer.backward_layer)
        return layer.merge_mode == "concat" and all(map(_can_tap_layer, halves))
    if type(layer) in (layers.LSTM, layers.GRU):
        plain = layer.use_bias and getattr(layer, "reset_after", True)
        return plain and not (layer.stateful or layer.return_state)
    if type(layer) is layers.Concatenate and layer.axis % len(layer.output.shape) == 0:
        return False
    if type(layer) is layers.Dense:
        return not layer.lora_enabled
    return type(layer) in _ROW_BY_ROW


class Taps:
    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._values: dict[int, tf.Tensor] = {}
        # For each product: its kernel, its bias, and its inputs and outputs at each step.
        self._products: list[tuple[Any, Any, list[tf.Tensor], list[tf.Tensor]]] = []
        self._tapped = keras.models.clone_model(
            model, clone_function=lambda layer: _Tap(self, layer) if layer.weights else layer
        )

    def gradients(
        self, weights: list[tf.Tensor], features: tf.Tensor, loss_of: Any
    ) -> list[tf.Tensor]:
        """`features` is led by units and rows. Gives units by values, for each weight."""
        units = features.shape[0]
        self._values = dict(zip(map(id, self._model.weights), weights, strict=True))
        self._products = []
        with tf.GradientTape() as self._tape:
            outputs = self._tapped(tf.reshape(features, (-1, *features.shape[2:])), training=False)
            loss = loss_of(tf.reshape(outputs, (*features.shape[:2], -1)))
        sources = [made for *_, made in self._products]
        errors = self._tape.gradient(loss, sources, unconnected_gradients="zero")

        def by_unit(steps: list[tf.Tensor]) -> tf.Tensor:
            return tf.concat([tf.reshape(s, (units, -1, s.shape[-1])) for s in steps], axis=1)

        parts = defaultdict(list)
        for (kernel, bias, inputs, _), back in zip(self._products, errors, strict=True):
            parts[id(kernel)].append(tf.matmul(by_unit(inputs), by_unit(back), transpose_a=True))
            parts[id(bias)].append(tf.reduce_sum(by_unit(back), axis=1))

        def whole(weight: Any) -> tf.Tensor:
            # A GRU's bias has a row for each of its two products. Otherwise a weight's uses add up.
            flat = tf.concat([tf.reshape(part, (units, -1)) for part in parts[id(weight)]], axis=1)
            return tf.add_n(tf.split(flat, flat.shape[1] // math.prod(weight.shape), axis=1))

        return list(map(whole, self._model.weights))

    def _product(self, kernel: Any, bias: Any, row: int | None = None) -> Any:
        """A function that applies the weights, and notes each call."""
        inputs: list[tf.Tensor] = []
        outputs: list[tf.Tensor] = []
        self._products.append((kernel, bias, inputs, outputs))
        offset = 0.0 if bias is None else self._values[id(bias)]

        def apply(x: tf.Tensor) -> tf.Tensor:
            y = tf.matmul(x, self._values[id(kernel)]) + (offset if row is None else offset[row])  # type: ignore[index]
            self._tape.watch(y)
            inputs.append(x)
            outputs.append(y)
            return y

        return apply

    def run(self, layer: Any, x: tf.Tensor) -> tf.Tensor:
        if isinstance(layer, layers.Dense):
            return layer.activation(self._product(layer.kernel, layer.bias)(x))
        if isinstance(layer, layers.Bidirectional):
            ahead, behind = self.run(layer.forward_layer, x), self.run(layer.backward_layer, x)
            return tf.concat([ahead, behind[:, ::-1] if layer.return_sequences else behind], -1)
        cell, is_gru = layer.cell, isinstance(layer, layers.GRU)
        from_input = self._product(cell.kernel, cell.bias, 0 if is_gru else None)
        from_state = self._product(cell.recurrent_kernel, *((cell.bias, 1) if is_gru else (None,)))
        state = memory = tf.zeros((x.shape[0], layer.units))
        states = []
        for step in tf.unstack(x, axis=1)[:: -1 if layer.go_backwards else 1]:
            if is_gru:
                state = _gru_step(cell, from_input(step), from_state(state), state)
            else:
                state, memory = _lstm_step(cell, from_input(step) + from_state(state), memory)
                memory = _kept(memory)
            states.append(state)
        return tf.stack(states, axis=1) if layer.return_sequences else state


@tf.custom_gradient  # type: ignore[untyped-decorator]
def _kept(value: tf.Tensor) -> tuple[tf.Tensor, Any]:
    """The identity. Without it, XLA fuses a chain of steps and computes it again for each one."""

    def barrier(x: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(xla.optimization_barrier(x)[0], x.shape)

    return barrier(value), barrier


def _gru_step(cell: Any, new: tf.Tensor, old: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
    (new_z, new_r, new_h), (old_z, old_r, old_h) = tf.split(new, 3, 1), tf.split(old, 3, 1)
    keep = cell.recurrent_activation(new_z + old_z)
    candidate = cell.activation(new_h + cell.recurrent_activation(new_r + old_r) * old_h)
    return candidate + keep * (state - candidate)


def _lstm_step(cell: Any, gates: tf.Tensor, memory: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    admit, keep, candidate, emit = tf.split(gates, 4, 1)
    gate = cell.recurrent_activation
    memory = gate(keep) * memory + gate(admit) * cell.activation(candidate)
    return gate(emit) * cell.activation(memory), memory


class _Tap(keras.Layer):  # type: ignore[misc]
    def __init__(self, taps: Taps, layer: keras.Layer) -> None:
        super().__init__()
        # As functions, so that Keras does not adopt the layer and its weights.
        self._run = partial(taps.run, layer)
        self._spec = partial(layer.compute_output_spec)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return self._run(x)

    def compute_output_spec(self, x: keras.KerasTensor) -> keras.KerasTensor:
        return self._spec(x)
