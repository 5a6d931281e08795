import json
import subprocess
import sys

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from support import World, secagg

from secagg.audit.verifier import verify
from secagg.errors import VerificationError
from secagg.ledger.entries import NO_PREVIOUS, Created, parse_line, signed_line
from secagg.ledger.store import MemoryLedger


@pytest.fixture(scope="module")
def world():
    world = World(np.ones((8, 3)), groups=2, smallest_group=3, noise_multiplier=5, rounds=30)
    server = world.server()
    for _ in range(3):
        server.run_round()
    server.close()
    world.lines = list(server.ledger.lines())
    return world


def signed_again(world, edit, signer=None):
    """The server rewrites history. Events 3 to 5 are the rounds."""
    entries = [parse_line(line)[1] for line in world.lines]
    events = [entry.event for entry in entries]
    edit(events)
    lines, previous = [], NO_PREVIOUS
    for index, event in enumerate(events):
        entry = replace(entries[0], index=index, previous=previous, event=event)
        line, previous = signed_line(entry, signer or world.signer)
        lines.append(line)
    return lines


def change(index, **fields):
    def edit(events):
        values = {name: value(events[index]) for name, value in fields.items()}
        events[index] = replace(events[index], **values)

    return edit


def first_group(**fields):
    def groups(entry):
        values = {name: value(entry) for name, value in fields.items()}
        return (replace(entry.groups[0], **values), *entry.groups[1:])

    return change(3, groups=groups)


def test_the_guarantee_counts_every_allowed_round_and_spent_only_those_answered(world):
    figures = verify(signed_again(world, lambda _: None), world.run.hash).figures()
    assert figures["epsilon"] == pytest.approx(4.866, abs=1e-3)
    assert figures["epsilon_if_all_collude"] > figures["epsilon"]
    assert figures["spent"]["c0"]["rounds"] == 3 and figures["spent"]["c0"]["epsilon"] < 1.4
    assert b"epsilon" not in b"".join(world.lines)


def test_any_changed_byte_is_caught(world):
    text = b"".join(world.lines)

    @given(st.integers(0, len(text) - 2), st.integers(1, 255))
    def check(position, flip):
        damaged = bytearray(text)
        damaged[position] ^= flip
        with pytest.raises(VerificationError):
            verify(bytes(damaged).split(b"\n"), world.run.hash)

    check()


def test_any_cut_deletion_swap_or_repeat_is_caught(world):
    lines = world.lines
    for at in range(len(lines)):
        swapped = [*lines]
        swapped[at - 1], swapped[at] = lines[at], lines[at - 1]
        for bad in (
            lines[:at],
            lines[:at] + lines[at + 1 :],
            lines[: at + 1] + lines[at:],
            swapped,
        ):
            with pytest.raises(VerificationError):
                verify(bad, world.run.hash)
    with pytest.raises(VerificationError, match="unfinished"):
        verify(lines[:-1], world.run.hash)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda events: events.pop(4), "entry 4 .* out of order"),
        (lambda events: events.pop(5), "closing entry does not match"),
        (lambda events: events.append(events[5]), "after the closing"),
        (change(1, rounds=lambda _: 3), "not the manifest's"),
        (
            change(2, manifest=lambda e: msgspec.Raw(bytes(e.manifest).replace(b"5.0", b"9.0"))),
            "hash",
        ),
        (change(3, mechanism=lambda e: replace(e.mechanism, noise_multiplier=9.0)), "mechanism"),
        (change(3, model_after=lambda _: "0" * 64), "does not start from"),
        (change(3, receipts=lambda e: e.receipts[:2]), "too few receipts"),
        (change(3, receipts=lambda e: e.receipts[:1] * 3), "too few receipts"),
        (change(3, groups=lambda e: e.groups[:1]), "left out"),
        (first_group(headers=lambda e: e.groups[0].headers[1:]), "other replies"),
        (first_group(headers=lambda e: e.groups[0].headers * 2), "replies twice"),
        (first_group(headers=lambda e: e.groups[1].headers), "another round, group or model"),
    ],
)
def test_a_server_that_rewrites_and_signs_again_is_caught(world, edit, cause):
    with pytest.raises(VerificationError, match=cause):
        verify(signed_again(world, edit), world.run.hash)


def test_another_key_cannot_stand_in_for_the_server(world):
    forger = MemoryLedger(world.signer.name).signer
    lines = signed_again(
        world, lambda events: events.__setitem__(0, Created(forger.name, forger.public_key)), forger
    )
    with pytest.raises(VerificationError, match="not signed by the manifest's server"):
        verify(lines, world.run.hash)


def test_the_command(world, tmp_path):
    path, text = tmp_path / "ledger.jsonl", b"".join(world.lines)
    path.write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n") + b"\r\n")
    good = secagg("audit", "verify", path, "--manifest", world.run.hash, "--json")
    assert good.returncode == 0 and json.loads(good.stdout)["verified"]
    assert "4.867" in secagg("audit", "verify", path, "--manifest", world.run.hash).stdout

    other = secagg("audit", "verify", path, "--manifest", "0" * 64, "--json")
    assert other.returncode == 1 and not json.loads(other.stdout)["verified"]
    assert secagg("audit", "verify", path, "--manifest", "abc").returncode == 2
    assert secagg("audit", "verify", tmp_path / "no", "--manifest", "0" * 64).returncode == 2


def test_verifying_and_holding_keys_load_neither_tensorflow_nor_flower():
    script = (
        "import sys, secagg.cli.audit, secagg.cli.plan, secagg.client.node;"
        "sys.exit(bool({'tensorflow', 'keras', 'flwr'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
