"""The sum of units' clipped gradients for a Keras model, on an integer grid."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from secagg.errors import InputError
from secagg.tasks.taps import Taps, can_tap

# Takes outputs and the other columns, each led by units and rows. Gives a loss for each row.
Loss = Callable[..., tf.Tensor]
# Covers float32's rounding of the factor and of each product, so no unit passes its bound.
_SHRINK = 1 - 1e-6
# Times the finest grid, this stays within 32 bits.
_MOST_UNITS_AT_ONCE = 1024
# A call whose gradients stay in the processor's cache is much the quickest.
_VALUES_AT_ONCE, _ROWS_AT_ONCE = 2**21, 4096


def refuse_mixing(model: keras.Model) -> None:
    """A layer that looks across a batch, or remembers one, would let a unit move the others."""
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.BatchNormalization) or getattr(layer, "stateful", False):
            raise InputError(
                f"the layer {layer.name!r} ({type(layer).__name__}) mixes examples, so DP-SGD "
                "cannot bound one unit's effect. LayerNormalization can replace batch normalisation"
            )


class ClippedSum:
    """Dropout is off. Dense and recurrent models take the batched path; any other model is run on
    each unit apart, so even a layer that we do not know cannot mix units."""

    def __init__(self, model: keras.Model, loss: Loss, *, batched: bool = True) -> None:
        refuse_mixing(model)
        self._model, self._loss = model, loss
        self._taps = Taps(model) if batched and can_tap(model) else None
        self._compiled = tf.function(self._sum, jit_compile=bool(self._taps), autograph=False)

    def units_at_once(self, rows_each: int) -> int:
        """The best number for a call. Keep to it, so that XLA compiles once."""
        fitting = min(_VALUES_AT_ONCE // self._model.count_params(), _ROWS_AT_ONCE // rows_each)
        return min(1 << max(int(fitting).bit_length() - 1, 0), _MOST_UNITS_AT_ONCE)

    def __call__(
        self,
        weights: NDArray[Any],
        columns: list[NDArray[np.float32]],
        clip_norm: float,
        clip_steps: int,
    ) -> tuple[NDArray[np.int64], int]:
        """`columns` is the features, each row's share of its unit's loss, and the loss's own.

        A unit whose shares are all zero is padding. Also gives the units within the clip norm,
        less those past it.
        """
        assert len(columns[0]) <= _MOST_UNITS_AT_ONCE
        bounds = np.array([clip_norm, clip_steps], np.float64)
        with np.errstate(over="ignore"):
            total, votes = self._compiled(weights.astype(np.float32), bounds, *columns)
        return total.numpy().astype(np.int64), int(votes)

    def _sum(
        self,
        vector: tf.Tensor,
        bounds: tf.Tensor,
        features: tf.Tensor,
        shares: tf.Tensor,
        *rest: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        variables = self._model.weights
        sizes = [int(np.prod(variable.shape)) for variable in variables]
        weights = [
            tf.reshape(p, v.shape) for p, v in zip(tf.split(vector, sizes), variables, strict=True)
        ]
        if self._taps:
            parts = self._taps.gradients(
                weights,
                features,
                lambda outputs: tf.reduce_sum(shares * self._loss(outputs, *rest)),
            )
        else:
            parts = tf.vectorized_map(
                lambda unit: self._of_unit(weights, *unit), (features, shares, *rest)
            )
        parts = [
            p if v.trainable else tf.zeros_like(p) for p, v in zip(parts, variables, strict=True)
        ]

        # In float64 the squares are exact, and cannot overflow or underflow.
        norms = tf.sqrt(
            tf.add_n([tf.reduce_sum(tf.square(tf.cast(p, tf.float64)), axis=1) for p in parts])
        )
        factors = tf.cast(bounds[1] * _SHRINK / tf.maximum(norms, bounds[0]), tf.float32)
        usable = tf.math.is_finite(norms) & tf.math.is_finite(factors)
        usable &= tf.reduce_any(shares > 0, axis=1)
        totals = [
            tf.reduce_sum(tf.cast(tf.where(usable[:, None], p * factors[:, None], 0), tf.int32), 0)
            for p in parts
        ]
        votes = tf.where(usable, tf.where(norms <= bounds[0], 1, -1), 0)
        return tf.concat(totals, 0), tf.reduce_sum(votes)

    def _of_unit(
        self, weights: list[tf.Tensor], features: tf.Tensor, shares: tf.Tensor, *rest: tf.Tensor
    ) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(weights)
            with keras.StatelessScope(list(zip(self._model.weights, weights, strict=True))):
                outputs = self._model(features, training=False)
            losses = self._loss(
                tf.reshape(outputs, (1, shares.shape[0], -1)), *(r[None] for r in rest)
            )
            loss = tf.reduce_sum(shares * losses[0])
        gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
        return [tf.reshape(gradient, (-1,)) for gradient in gradients]
