import os
import random
import subprocess
import sys

import numpy as np
import pytest

from secagg import InputError, private_mean

pytestmark = pytest.mark.filterwarnings("error")


def unit_rows(clients, size):
    rows = np.random.default_rng(size).standard_normal((clients, size), np.float32)
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) * np.float32(1.01))


@pytest.mark.parametrize("size", [1, 2047, 2048, 2049, 51_200])
def test_without_noise_the_mean_is_the_clear_one(size):
    rows = unit_rows(7, size)
    before = rows.copy()
    for _ in range(2):
        mean = private_mean(rows, clip_norm=1, noise_multiplier=0).mean
        np.testing.assert_allclose(mean, rows.mean(axis=0, dtype=float), rtol=0, atol=1e-6)
    assert np.array_equal(rows, before)


def test_ten_million_values_fit_in_bounded_memory():
    script = """if True:
        import resource, sys, numpy as np
        from secagg import private_mean
        def peak():
            unit = 1 if sys.platform == "darwin" else 1024
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        rows = np.random.default_rng(0).standard_normal((2, 10_000_000), np.float32)
        before = peak()
        result = private_mean(rows, clip_norm=4000, noise_multiplier=0)
        growth = (peak() - before) / rows[0].nbytes
        print(growth, np.abs(result.mean - rows.mean(axis=0, dtype=float)).max() / 4000)
    """
    child = subprocess.run([sys.executable, "-Werror", "-c", script], capture_output=True)
    assert (child.returncode, child.stderr) == (0, b"")
    growth, error = map(float, child.stdout.split())
    # Both clients, four holders and the server, with all their ledgers, share this one process.
    assert growth < 20 and error < 1e-6


def test_rows_are_clipped_and_then_weighed():
    rows = [[30, 40], [0.3, 0], [0, 0]]
    mean = private_mean(rows, clip_norm=1, noise_multiplier=0, weights=[10, 30, 60]).mean
    np.testing.assert_allclose(mean, [0.06 + 0.09, 0.08], atol=1e-6)


def test_bad_rows_count_as_zeros():
    rows = [[np.nan, 1], [1, np.inf], [0, 0], [0.4, 0.8]]
    mean = private_mean(rows, clip_norm=1, noise_multiplier=0).mean
    np.testing.assert_allclose(mean, [0.1, 0.2], atol=1e-6)


@pytest.mark.parametrize("fill", [0, np.nan])
def test_the_sum_carries_the_full_noise(fill):
    mean = private_mean(np.full((4, 50_000), fill), clip_norm=3, noise_multiplier=2).mean
    assert (4 * mean).std() == pytest.approx(6, rel=0.02)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("clients", "z"), [(200, 0), (200, 1), (200, 500), (1, 0), (2, 3)])
def test_every_update_on_one_coordinate_does_not_wrap(clients, z, sign):
    rows = np.zeros((clients, 3))
    rows[:, 0] = sign * 1e9
    mean = private_mean(rows, clip_norm=1, noise_multiplier=z).mean
    assert mean[0] == pytest.approx(sign, abs=7 * z / clients + 1e-6)


def noise():
    return private_mean(np.zeros((2, 8)), clip_norm=1, noise_multiplier=1).mean.tobytes()


def test_global_seeds_do_not_reach_the_noise():
    import keras

    drawn = set()
    for _ in range(2):
        keras.utils.set_random_seed(7)
        random.seed(7)
        drawn.add(noise())
    assert len(drawn) == 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_draws_other_keys_and_noise():
    from secagg.crypto import sharing

    def secrets():
        return noise() + sharing.new_shared_key(4, 3)[0][:16].tobytes()

    secrets()
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.write(writer, secrets())
        os._exit(0)
    ours, theirs = secrets(), os.read(reader, 128)
    os.waitpid(child, 0)
    assert len(theirs) == 128 and ours[:64] != theirs[:64] and ours[64:] != theirs[64:]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"updates": [1, 2]}, "clients-by-values"),
        ({"updates": [[]]}, "clients-by-values"),
        ({"updates": [[1], [1, 2]]}, "differ in length"),
        ({"updates": [["a"]]}, "real numbers"),
        ({"weights": [1]}, "50 positive"),
        ({"weights": [-1] * 50}, "50 positive"),
        ({"clip_norm": 0}, "clip_norm"),
        ({"noise_multiplier": np.nan}, "noise_multiplier"),
        ({"noise_multiplier": 1e-6}, "too small"),
        ({"noise_multiplier": 1e12}, "no room"),
    ],
)
def test_bad_arguments_are_explained(changes, cause):
    usual = {"updates": np.ones((50, 2)), "clip_norm": 1, "noise_multiplier": 1}
    with pytest.raises(InputError, match=cause):
        private_mean(**usual | changes)
