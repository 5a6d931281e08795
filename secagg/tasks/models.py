"""The Keras models. Each is defined here once."""

import keras

from secagg.tasks.settings import ForecastSettings
from secagg.tasks.windows import FEATURES


def forecaster(settings: ForecastSettings) -> keras.Model:
    """One hidden layer beside a linear path. Noise grows with the parameters, so it is small."""

    def output(**options: object) -> keras.Layer:
        # Clipped updates travel only so far, and should not be spent undoing a wild start.
        small = keras.initializers.RandomNormal(stddev=0.05)
        return keras.layers.Dense(1, kernel_initializer=small, **options)

    window = keras.Input((FEATURES,), name="window")
    hidden = keras.layers.Dense(settings.hidden_units, activation="relu", name="hidden")(window)
    change = output(name="nonlinear")(hidden) + output(name="linear", use_bias=False)(window)
    return keras.Model(window, change, name="forecaster")
