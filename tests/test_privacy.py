import math

import dp_accounting
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays as numpy_arrays
from scipy import stats
from support import World

from secagg.audit.verifier import verify
from secagg.crypto.ring import Q
from secagg.errors import InputError
from secagg.privacy.accounting import SpreadGaussian, format_epsilon, noise_multiplier_for
from secagg.privacy.encoding import Encoding, UnusableUpdate
from secagg.protocol import arrays
from secagg.protocol.messages import Train

finite_updates = st.sampled_from(["f2", "f4", "f8", "i1", "i8", "u8"]).flatmap(
    lambda dtype: numpy_arrays(
        dtype, st.integers(1, 40), elements={"allow_nan": False, "allow_infinity": False}
    )
)


@given(finite_updates, st.floats(1e-30, 1e30), st.floats(1e-6, 1), st.integers(1, 5000))
def test_no_update_encodes_past_the_clip_norm(update, clip_norm, weight, group):
    encoding = Encoding.finest(clip_norm, 1, 1, group)
    encoded = encoding.encode(update, weight)
    assert sum(int(value) ** 2 for value in encoded) <= (weight * encoding.clip_steps) ** 2
    exact = update.astype(np.longdouble)
    clipped = exact * weight / max(clip_norm, np.sqrt(np.square(exact).sum()))
    assert np.abs(encoded - clipped * encoding.clip_steps).max() <= 1.5


@given(st.integers(1, 100_000), st.floats(0.01, 2000), st.floats(0, 1))
def test_the_grid_is_the_finest_that_cannot_wrap(largest, z, honest_share):
    honest = max(round(largest * honest_share), 1)

    def fits(steps):
        reach = steps * (largest + 8 * z * math.sqrt(largest / honest)) + 64 * math.sqrt(largest)
        return reach < Q / 2 and steps * z / math.sqrt(honest) <= 2**27

    try:
        encoding = Encoding.finest(1, z, honest, largest)
    except InputError:
        assume(False)
    assert fits(encoding.clip_steps) and not fits(encoding.clip_steps + 1.001)
    assert 2**8 <= encoding.noise_steps <= 2**27


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_non_finite_updates_are_not_encoded(bad):
    with pytest.raises(UnusableUpdate):
        Encoding.finest(1, 1, 1, 1).encode(np.array([0.5, bad, 0.1]), 1)


def test_an_update_whose_squares_overflow_keeps_its_direction():
    encoding = Encoding.finest(1, 0, 1, 1)
    decoded = encoding.decode(encoding.encode(np.array([3e300, -4e300]), 1))
    assert decoded == pytest.approx([0.6, -0.8])


def test_the_integer_norm_is_checked_after_the_cast():
    with pytest.raises(UnusableUpdate, match="longer than the clip norm"):
        Encoding.finest(1, 1, 1, 10).encode(np.ones(9), weight=1.01)


def test_every_kind_of_array_comes_back_through_a_round():
    model = [
        np.full((2, 3, 1, 2), 6e-8, np.float16),
        np.array(2**40 + 1),
        np.empty((0, 4), np.float32),
        np.array([-7, 127], np.int8),
        np.array([True, False]),
        np.array([0.1]),
    ]
    specs, vector = arrays.describe(model), arrays.flatten(model)
    update = np.zeros(len(vector))
    update[12:15] = 3
    moved = vector + World([update] * 3, clip_norm=6).server().run_round().update
    expected = [model[0], model[1] + 3, model[2], np.array([-4, 127], np.int8), *model[4:]]
    for got, wanted in zip(arrays.unflatten(moved, specs), expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-6)


def test_tiny_float16_values_are_still_clipped():
    encoding = Encoding.finest(1e-7, 0, 1, 1)
    encoded = encoding.encode(np.full(10_000, 6e-8, np.float16), 1)
    assert np.linalg.norm(encoding.decode(encoded)) == pytest.approx(1e-7, rel=1e-5)


def test_epsilon_matches_the_published_figure_and_a_loss_distribution():
    epsilon = SpreadGaussian(1, 5, honest=1).epsilon(30, 1e-5)
    reference = dp_accounting.pld.PLDAccountant().compose(dp_accounting.GaussianDpEvent(5), 30)
    assert epsilon == pytest.approx(4.866, abs=5e-4)
    assert epsilon == pytest.approx(reference.get_epsilon(1e-5), abs=1e-3)


def test_full_collusion_leaves_one_clients_noise():
    assert SpreadGaussian(1, 10, honest=4).epsilon(30, 1e-5, "all") == pytest.approx(
        4.866, abs=5e-4
    )


@given(st.floats(1e-4, 1e6), st.sampled_from([1e-30, 1e-9, 1e-5, 0.01]), st.integers(1, 10**6))
def test_calibrated_noise_is_enough_and_no_more(target, delta, rounds):
    z = noise_multiplier_for(target, delta, rounds)
    assert SpreadGaussian(1, z, 1).epsilon(rounds, delta) <= target
    assert SpreadGaussian(1, z * 0.9999, 1).epsilon(rounds, delta) > target


def test_printed_epsilons_round_up():
    printed = [format_epsilon(e) for e in (0, 0.1, 0.9999991, 1.00001, 4.86601, 12345.0, math.inf)]
    assert printed == ["0", "0.1", "1", "1.001", "4.867", "12350", "no guarantee"]


@pytest.mark.parametrize(("dropouts", "colluders"), [(0, 0), (0, 2), (3, 0), (3, 2)])
def test_opened_noise_has_the_variance_that_the_ledger_claims(dropouts, colluders):
    """The honest members' part of it must reach the full variance alone."""
    world = World(
        np.zeros((8, 100_000)), clip_norm=0.5, noise_multiplier=2, smallest_group=5,
        colluders=colluders,
    )  # fmt: skip
    gone = {f"c{i}" for i in range(dropouts)}
    world.network.tamper = lambda name, request, reply: (
        None if name in gone and isinstance(request, Train) else reply
    )
    server = world.server()
    replies = 8 - dropouts
    noise = server.run_round().update * replies
    server.close()
    claim = verify(server.ledger.lines(), world.run.hash).run.manifest.terms.mechanism
    needed = (claim.noise_multiplier * claim.clip_norm) ** 2
    assert noise.var() == pytest.approx(needed * replies / claim.honest, rel=0.03)
    assert noise.var() * (replies - colluders) / replies > needed * 0.97
    assert stats.normaltest(noise).pvalue > 1e-9
