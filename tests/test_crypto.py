import hashlib
import itertools
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import World
from tenseal import sealapi
from tenseal.sealapi import util

from secagg.crypto import ckks, ring, sealing, sharing
from secagg.crypto.randomness import fresh_generator, rounded_gaussian
from secagg.crypto.ring import DEGREE, WORD, Q
from secagg.errors import VerificationError

RUN = "ab" * 32
quorums = st.integers(2, 8).flatmap(lambda m: st.tuples(st.just(m), st.integers(m // 2 + 1, m)))


def seal_decrypts(folder, key, body, public):
    """One block through SEAL's own Decryptor, which loads objects only from files."""
    context, path = ring.CONTEXT, folder / "object"
    sealapi.Plaintext("1").save(str(path))
    magic_and_version = path.read_bytes()[:5]

    def framed(payload):
        return magic_and_version + struct.pack("<BHQ", 0, 0, 16 + len(payload)) + payload

    def load(target, fields, values):
        words = framed(struct.pack("<Q", len(values)) + np.asarray(values, "<u8").tobytes())
        path.write_bytes(framed(struct.pack("<4Q", *context.first_parms_id()) + fields + words))
        target.load(context, str(path))
        return target

    tables = util.NTTTables(11, sealapi.Modulus(Q))
    parts = [v % Q for v in util.ntt_negacyclic_harvey(body.tolist(), tables)] + public.tolist()
    ciphertext = load(sealapi.Ciphertext(), struct.pack("<?3QdQ", 1, 2, DEGREE, 1, 1.0, 1), parts)
    secret = load(sealapi.SecretKey(), struct.pack("<Qd", DEGREE, 1.0), key)
    plain = sealapi.Plaintext()
    sealapi.Decryptor(context, secret).decrypt(ciphertext, plain)
    opened = util.inverse_ntt_negacyclic_harvey([plain[i] for i in range(DEGREE)], tables)
    return (np.array(opened) + Q // 2) % Q - Q // 2


def summed_round(clients=5, size=2 * DEGREE):
    world = World(np.random.default_rng(0).normal(0, 0.01, (clients, size)))
    uploads, total = world.uploads(range(clients)), ckks.RunningSum(size)
    for upload in uploads:
        total.add(np.frombuffer(upload.ciphertext, WORD))
    answers = {h: world.ask_holder(h, [(0, uploads)]).share_sums[0] for h in range(4)}
    return world, total.residues(), {h: sharing.decode_share(s) for h, s in answers.items()}


def test_seals_own_decryptor_opens_a_summed_ciphertext(tmp_path):
    world, total, shares = summed_round()
    key, public = sharing.join(shares, 3), ckks.public_polynomials(world.run.hash, len(total))
    blocks = zip(total.reshape(2, DEGREE), public, strict=True)
    by_seal = np.concatenate([seal_decrypts(tmp_path, key, *block) for block in blocks])
    assert np.array_equal(by_seal, ckks.decrypt(world.run.hash, key, total))
    opened = world.run.manifest.terms.encoding.decode(by_seal)
    np.testing.assert_allclose(opened, world.updates.sum(axis=0), atol=1e-6)


def test_fewer_holders_than_the_threshold_open_nothing():
    world, total, shares = summed_round()
    for pair in itertools.combinations(shares, 2):
        held = {holder: shares[holder] for holder in pair}
        with pytest.raises(VerificationError, match="2 key holders answered"):
            sharing.join(held, 3)
        opened = ckks.decrypt(world.run.hash, sharing.join(held, 2), total)
        assert stats.kstest(opened / Q + 0.5, "uniform").pvalue > 1e-9
        assert abs(np.corrcoef(opened, world.updates.sum(axis=0))[0, 1]) < 0.1


def test_parameters_meet_seals_192_bit_level():
    assert ring.CONTEXT.first_context_data().qualifiers().sec_level == sealapi.SEC_LEVEL_TYPE.TC192
    assert Q.bit_length() == 32


@pytest.mark.parametrize("noise", [0, 256, 2**27])
def test_a_ciphertext_is_uniform_and_carries_the_noise_and_the_error(noise):
    key, _ = sharing.new_shared_key(4, 3)
    ciphertext = ckks.encrypt(RUN, key, np.zeros(100_000, np.int32), noise)
    assert stats.kstest(ciphertext / Q, "uniform").pvalue > 1e-9
    assert ckks.decrypt(RUN, key, ciphertext).std() == pytest.approx(np.hypot(noise, 8), rel=0.015)


def test_public_polynomials_differ_by_block_and_by_run():
    rows = [*ckks.public_polynomials(RUN, 3 * DEGREE), *ckks.public_polynomials("cd" * 32, 1)]
    assert len({row.tobytes() for row in rows}) == 4


def test_seed_expansion_skips_words_past_the_modulus():
    def words(seed, count):
        return np.frombuffer(hashlib.shake_256(seed).digest(4 * count), WORD)

    seed = next(s for n in itertools.count() if words(s := b"%d" % n, DEGREE).max() >= Q)
    stream = words(seed, DEGREE + 8)
    assert np.array_equal(ring.uniform_polynomial(seed), stream[stream < Q][:DEGREE])


def test_the_sampler_is_a_rounded_gaussian():
    draws = rounded_gaussian(fresh_generator(), 256, 500_000)
    edges = np.r_[-np.inf, np.arange(-800, 801, 16) + 0.5, np.inf]
    expected = np.diff(stats.norm(0, 256).cdf(edges)) * len(draws)
    assert stats.chisquare(np.histogram(draws, edges)[0], expected).pvalue > 1e-9


@given(quorums, st.randoms(use_true_random=False), st.integers(1, 4))
def test_any_quorums_sums_of_shares_give_the_sum_of_keys(quorum, random, clients):
    holders, threshold = quorum
    dealt = [sharing.new_shared_key(holders, threshold) for _ in range(clients)]
    answering = random.sample(range(holders), random.randint(threshold, holders))
    sums = {
        h: sum(sharing.decode_share(shares[h]).astype(np.int64) for _, shares in dealt) % Q
        for h in answering
    }
    expected = sum(key.astype(np.int64) for key, _ in dealt) % Q
    assert np.array_equal(sharing.join(sums, threshold), expected)


@given(quorums.filter(lambda q: q[0] > q[1]), st.integers(0, 7), st.integers(0, DEGREE - 1))
def test_a_spare_answer_exposes_any_wrong_one(quorum, liar, position):
    holders, threshold = quorum
    _, encoded = sharing.new_shared_key(holders, threshold)
    shares = {h: sharing.decode_share(share).copy() for h, share in enumerate(encoded)}
    shares[liar % holders][position] ^= 1
    with pytest.raises(VerificationError, match="disagree"):
        sharing.join(shares, threshold)


@pytest.mark.parametrize("encoded", [b"", b"x" * 33, b"\xff" * 8192])
def test_malformed_shares_are_rejected(encoded):
    with pytest.raises(VerificationError):
        sharing.decode_share(encoded)


def test_a_sealed_share_opens_only_for_its_holder_and_context():
    holder, other = (sealing.OpeningKey(sealing.new_secret()) for _ in range(2))
    sealed = sealing.seal(b"share", holder.public, b"here")
    assert holder.open(sealed, b"here") == b"share"
    assert len(holder.public) == sealing.PUBLIC_BYTES
    for key, box, context in [(other, sealed, b"here"), (holder, sealed, b"x"), (holder, b"", b"")]:
        with pytest.raises(VerificationError):
            key.open(box, context)
    for malformed in (b"", b"\xff" * sealing.PUBLIC_BYTES, holder.public[:-32] + bytes(32)):
        with pytest.raises(VerificationError):
            sealing.check_public(malformed)
