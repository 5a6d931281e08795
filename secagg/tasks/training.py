"""Training many small clients at once, each with its own weights, in one compiled loop."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from secagg.protocol import arrays
from secagg.protocol.arrays import Vector
from secagg.tasks.settings import LocalTraining
from secagg.tasks.windows import Windows

Weights = NDArray[np.float32]
# Bounds the memory of one compiled call, whatever the number of clients.
_ROWS_AT_ONCE = 2**18


class Cohort:
    """Clients that share a process. No client's rows or weights touch another's result."""

    def __init__(self, model: keras.Model, windows: Windows, settings: LocalTraining) -> None:
        self._model, self._settings = model, settings
        self._specs = arrays.describe(model.get_weights())
        self._starts, self._counts = windows.starts, windows.counts
        self._rows = [tf.constant(column) for column in _training_rows(windows)]
        self._lock = threading.Lock()
        self._latest: tuple[tuple[int, bytes], Weights] | None = None
        self._descend = tf.function(self._descent, jit_compile=True, autograph=False)
        self._forward = tf.function(self._outputs, jit_compile=True, autograph=False)

    def trainers(self) -> list[Callable[[int, Vector], Weights]]:
        """One for each client. The first to be asked for a round trains them all."""
        return [partial(self._update, client) for client in range(len(self._counts))]

    def _update(self, client: int, round_number: int, model: Vector) -> Weights:
        request = (round_number, model.tobytes())
        with self._lock:
            if self._latest is None or self._latest[0] != request:
                # Not Adam: it moves every weight equally far, so after clipping, less of the
                # update is left for the directions that matter, and noise does more harm.
                trained = self._train(model, self._settings.local_steps, adam=False)
                self._latest = request, trained - model.astype(np.float32)
            return self._latest[1][client]  # type: ignore[no-any-return]

    def train_alone(self, model: Vector, steps: int) -> Weights:
        """Each client's weights after training from `model`. One without windows keeps it."""
        return self._train(model, steps, adam=True)

    def _train(self, model: Vector, steps: int, *, adam: bool) -> Weights:
        weights = np.tile(model.astype(np.float32), (len(self._counts), 1))
        # Rows are shuffled once, and each call starts at a random one.
        first = np.random.default_rng().integers(np.maximum(self._counts, 1))
        trained = self._descend(weights, tf.constant(steps), first, adam).numpy()
        return np.where(self._counts[:, None] > 0, trained, weights)

    def predict(self, weights: Weights, windows: Windows) -> NDArray[np.float64]:
        """Forecasts for `windows`, from one vector of weights or from one for each client."""
        clients, longest = len(windows.counts), int(windows.counts.max())
        weights = np.broadcast_to(weights, (clients, weights.shape[-1]))
        outputs = np.empty(len(windows.truth), np.float32)
        width = max(min(_ROWS_AT_ONCE // clients, longest), 1)
        for first in range(0, longest, width):
            within = first + np.arange(width)
            real = within < windows.counts[:, None]
            rows = np.where(real, windows.starts[:, None] + within, 0)
            outputs[rows[real]] = self._forward(weights, windows.features[rows]).numpy()[real]
        return windows.forecast(outputs)

    def _output(self, weights: tf.Tensor, features: tf.Tensor) -> tf.Tensor:
        parts = tf.split(weights, [spec.size for spec in self._specs])
        variables = [tf.reshape(p, s.shape) for p, s in zip(parts, self._specs, strict=True)]
        return self._model.stateless_call(variables, [], features)[0][:, 0]

    def _outputs(self, weights: tf.Tensor, features: tf.Tensor) -> tf.Tensor:
        return tf.vectorized_map(lambda client: self._output(*client), (weights, features))

    def _gradient(self, client: tuple[tf.Tensor, ...]) -> tf.Tensor:
        # The tape is inside the map. Outside it, XLA compiles the loop again for every batch.
        weights, features, target, importance = client
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss = tf.reduce_mean(importance * tf.abs(self._output(weights, features) - target))
        return tape.gradient(loss, weights)

    def _descent(
        self, weights: tf.Tensor, steps: tf.Tensor, first: tf.Tensor, adam: bool
    ) -> tf.Tensor:
        settings = self._settings
        full_rate = settings.adam_learning_rate if adam else settings.learning_rate
        starts, counts = self._starts[:, None], np.maximum(self._counts, 1)[:, None]
        batch = first[:, None] + np.arange(settings.batch_size)

        def take_step(step: tf.Tensor, weights: tf.Tensor, moments: Any) -> tuple[Any, ...]:
            rows = starts + (batch + tf.cast(step, tf.int64) * settings.batch_size) % counts
            columns = [tf.gather(column, rows) for column in self._rows]
            direction = tf.vectorized_map(self._gradient, (weights, *columns))
            if adam:
                direction, moments = _adam(direction, moments, step + 1)
            rate = full_rate * tf.cast(1 - step / steps, tf.float32)
            return step + 1, weights - rate * direction, moments

        start = (0, weights, (tf.zeros_like(weights), tf.zeros_like(weights)))
        return tf.while_loop(lambda step, *_: step < steps, take_step, start)[1]


def _adam(gradient: tf.Tensor, moments: Any, steps: tf.Tensor) -> tuple[tf.Tensor, Any]:
    """Keras's Adam, with its defaults. Keras has no stateless optimisers on TensorFlow."""
    mean = 0.9 * moments[0] + 0.1 * gradient
    square = 0.999 * moments[1] + 0.001 * tf.square(gradient)
    age = tf.cast(steps, tf.float32)
    correction = tf.sqrt(1 - 0.999**age) / (1 - 0.9**age)
    return correction * mean / (tf.sqrt(square) + 1e-7), (mean, square)


def _training_rows(windows: Windows) -> list[Weights]:
    """Features, targets, and weights that make the loss each client's error in the data's unit."""
    owners = np.repeat(np.arange(len(windows.counts)), windows.counts)
    typical = (np.bincount(owners, windows.scale) / np.bincount(owners).clip(1))[owners]
    target = (windows.truth - windows.usual) / np.where(windows.scale > 0, windows.scale, 1)
    importance = windows.scale / np.where(typical > 0, typical, 1)
    shuffled = np.argsort(owners + np.random.default_rng().random(len(owners)) / 2)
    # The extra row gives a last client without windows something to index.
    return [
        np.concatenate([column[shuffled], np.zeros((1, *column.shape[1:]))], dtype=np.float32)
        for column in (windows.features, target, importance)
    ]
