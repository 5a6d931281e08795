"""The Keras models. Each is defined here once."""

import keras
from keras import layers

from secagg.tasks.settings import ForecastSettings


def forecaster(settings: ForecastSettings, inputs: int = 0) -> keras.Model:
    """A small network beside a linear path. Noise grows with the parameters, so small is better."""

    def output(**options: object) -> keras.Layer:
        # Clipped updates travel only so far, and should not be spent undoing a wild start.
        small = keras.initializers.RandomNormal(stddev=0.05)
        return layers.Dense(1, kernel_initializer=small, **options)

    window = flat = keras.Input(settings.input_shape(inputs), name="window")
    if settings.model != "seasonal":
        steps, channels = settings.input_shape(inputs)
        changes = layers.Cropping1D((0, channels - 1))(layers.Permute((2, 1))(window))
        last_step = layers.Cropping1D((steps - 1, 0))(window)
        flat = layers.Concatenate()([layers.Flatten()(changes), layers.Flatten()(last_step)])
    if settings.model in ("seasonal", "dense"):
        hidden = layers.Dense(settings.hidden_units, activation="relu", name="hidden")(flat)
    else:
        hidden = _recurrent(settings.model, settings.hidden_units, window)
    paths = [output(name="nonlinear")(hidden), output(name="linear", use_bias=False)(flat)]
    return keras.Model(window, layers.Add()(paths), name="forecaster")


def _recurrent(model: str, units: int, window: keras.KerasTensor) -> keras.KerasTensor:
    # Unrolled, a layer can be mapped over many clients and compiled.
    if model == "bilstm":
        return layers.Bidirectional(layers.LSTM(units, unroll=True))(window)
    if model == "lstm-gru":
        window = layers.LSTM(units, unroll=True, return_sequences=True)(window)
    return (layers.LSTM if model == "lstm" else layers.GRU)(units, unroll=True)(window)


def losses(kind: str, errors: keras.KerasTensor) -> keras.KerasTensor:
    return keras.ops.abs(errors) if kind == "mae" else keras.ops.square(errors)
