import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from secagg.errors import InputError
from secagg.privacy.encoding import UNIT_STEPS
from secagg.protocol import arrays
from secagg.tasks import models
from secagg.tasks.gradients import ClippedSum
from secagg.tasks.settings import ForecastSettings
from secagg.tasks.taps import can_tap

UNITS, ROWS = 6, 3


def squared(outputs, target):
    return (outputs[..., 0] - target) ** 2


def built_in(name):
    window = {} if name == "seasonal" else {"window": 5}
    return lambda: models.forecaster(ForecastSettings(model=name, **window))


def stack(*body):
    return lambda: keras.Sequential(
        [keras.Input((5, 2)), *(make() for make in body), layers.Dense(1)]
    )


def shared_layer():
    window, twice = keras.Input((2,)), layers.Dense(2, activation="tanh")
    return keras.Model(window, layers.Dense(1)(twice(twice(window))))


BATCHED = {
    name: built_in(name) for name in ("seasonal", "dense", "lstm", "gru", "bilstm", "lstm-gru")
} | {
    "shared layer": shared_layer,
    "frozen layer": stack(lambda: layers.Dense(3, trainable=False), layers.Flatten),
    "sequences": stack(
        lambda: layers.Bidirectional(layers.GRU(2, return_sequences=True)), layers.Flatten
    ),
}
GENERAL = {
    "convolution": stack(lambda: layers.Conv1D(3, 2), layers.LayerNormalization, layers.Flatten),
    "simple rnn": stack(lambda: layers.SimpleRNN(3)),
    "hidden mixing": stack(
        layers.Flatten,
        lambda: layers.Lambda(lambda x: x - tf.reduce_mean(x, 0), output_shape=(10,)),
    ),
}


def batch(model):
    random = np.random.default_rng(0)
    shares = random.random((UNITS, ROWS))
    shares[-1] = 0
    columns = [
        random.normal(size=(UNITS, ROWS, *model.input_shape[1:])),
        shares,
        random.normal(size=shares.shape),
    ]
    return [column.astype(np.float32) for column in columns]


def one_by_one(model, columns):
    for features, shares, target in zip(*columns, strict=True):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(shares * squared(model(features), target))
        found = dict(
            zip(
                map(id, model.trainable_weights),
                tape.gradient(loss, model.trainable_weights),
                strict=True,
            )
        )
        yield np.concatenate([np.ravel(found.get(id(w), np.zeros(w.shape))) for w in model.weights])


@pytest.mark.parametrize("name", [*BATCHED, *GENERAL])
def test_clipped_sums_equal_a_loop_over_units(name):
    model = (BATCHED | GENERAL)[name]()
    assert can_tap(model) == (name in BATCHED)
    columns = batch(model)
    gradients = np.array(list(one_by_one(model, columns)))[:-1]
    norms = np.linalg.norm(gradients, axis=1, keepdims=True)
    clip_norm = float(np.sort(norms, axis=0)[1:3].mean())
    expected = (gradients / np.maximum(norms, clip_norm)).sum(axis=0)

    total, votes = ClippedSum(model, squared)(
        arrays.flatten(model.get_weights()), columns, clip_norm, UNIT_STEPS
    )
    np.testing.assert_allclose(total / UNIT_STEPS, expected, atol=2e-5)
    assert votes == 2 - 3


@pytest.mark.parametrize("batched", [True, False])
def test_only_the_offending_units_gradient_is_lost_and_none_passes_the_bound(batched):
    model = BATCHED["dense"]()
    summed, weights = (
        ClippedSum(model, squared, batched=batched),
        arrays.flatten(model.get_weights()),
    )
    features, shares, target = batch(model)
    without = shares * (np.arange(UNITS) > 0)[:, None].astype(np.float32)
    others = summed(weights, [features, without, target], 0.01, UNIT_STEPS)[0]
    for value in (np.nan, np.inf, 1e30, 1e12, 1e3, 1, 1e-30):
        features[0] = value
        moved = summed(weights, [features, shares, target], 0.01, UNIT_STEPS)[0] - others
        assert sum(int(step) ** 2 for step in moved) <= UNIT_STEPS**2
        assert moved.any() == (value <= 1e12)


@pytest.mark.parametrize(
    "inner",
    [layers.BatchNormalization, lambda: keras.Sequential([layers.BatchNormalization()])],
)
def test_batch_normalisation_is_refused(inner):
    with pytest.raises(InputError, match="mixes examples"):
        ClippedSum(stack(layers.Flatten, inner)(), squared)
