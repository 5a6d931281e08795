import keras
import numpy as np
import pytest

from secagg.protocol import arrays
from secagg.tasks import models
from secagg.tasks.generated import generated_households
from secagg.tasks.settings import ForecastSettings, LocalTraining
from secagg.tasks.training import Cohort
from secagg.tasks.windows import Windows

EVERYTHING = slice(None)


def test_windows_never_span_a_gap_or_two_meters():
    values = np.arange(800.0).reshape(2, 400)
    values[0, 200] = np.nan
    windows = Windows.cut(values, 24, EVERYTHING)
    assert windows.truth.tolist() == [*range(168, 200), *range(369, 400), *range(568, 800)]
    assert np.array_equal(windows.last_value, windows.truth - 1)
    assert np.array_equal(windows.day_before, windows.truth - 24)
    assert np.array_equal(windows.usual, windows.truth - 96)


def test_a_window_sees_only_the_week_before_its_target():
    values = np.random.default_rng(0).random((1, 400))
    changed = values.copy()
    changed[0, 300:], changed[0, :132] = 1e15, 1e15
    one, other = (Windows.cut(v, 24, slice(300, 301)) for v in (values, changed))
    assert np.array_equal(one.features, other.features) and one.scale == other.scale


def test_features_do_not_depend_on_a_households_level():
    values = generated_households(1).values
    small, large = (Windows.cut(values * k, 24, EVERYTHING).features for k in (1, 1000))
    np.testing.assert_allclose(small, large, atol=1e-6)


@pytest.mark.parametrize("hidden_units", [1, 8])
def test_the_planned_size_is_the_models(hidden_units):
    settings = ForecastSettings(hidden_units=hidden_units)
    assert settings.parameters == models.forecaster(settings).count_params()


@pytest.mark.parametrize("adam", [False, True])
def test_training_together_equals_keras_training_each_client_alone(adam):
    values = generated_households(4).values[:, :200]
    values[1], values[3] = np.nan, np.nan
    windows, model = Windows.cut(values, 24, EVERYTHING), models.forecaster(ForecastSettings())
    start, steps = model.get_weights(), 5
    cohort = Cohort(model, windows, LocalTraining(batch_size=32, local_steps=steps))
    vector = arrays.flatten(start)
    together = np.array([vector + trainer(1, vector) for trainer in cohort.trainers()])
    if adam:
        together = cohort.train_alone(vector, steps)
    forecasts = cohort.predict(together, windows)
    assert np.array_equal(together[1], vector)

    for client, rows in [(0, slice(0, 32)), (2, slice(32, 64))]:
        scale, features = windows.scale[rows], windows.features[rows]
        target = (windows.truth - windows.usual)[rows] / scale
        model.set_weights(start)
        rate = keras.optimizers.schedules.PolynomialDecay(0.01 if adam else 0.5, steps, 0)
        model.compile((keras.optimizers.Adam if adam else keras.optimizers.SGD)(rate), "mae")
        for _ in range(steps):
            model.train_on_batch(features, target, sample_weight=scale / scale.mean())
        np.testing.assert_allclose(together[client], arrays.flatten(model.get_weights()), atol=2e-5)
        alone = windows.usual[rows] + scale * model(features).numpy()[:, 0]
        np.testing.assert_allclose(forecasts[rows], alone, atol=1e-4)
