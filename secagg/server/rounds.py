"""The server's rounds. Each step is stored before anything that depends on it is sent."""

import logging
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from secagg.crypto import ckks
from secagg.crypto.ring import WORD
from secagg.crypto.signing import digest
from secagg.errors import InputError, SecaggError, VerificationError
from secagg.ledger import membership
from secagg.ledger.entries import Aggregated, GroupRecord, Started
from secagg.ledger.store import Ledger
from secagg.protocol import messages
from secagg.protocol.arrays import Vector, vector_dtype
from secagg.protocol.manifest import Run
from secagg.protocol.messages import Close, Closing, Done
from secagg.server import optimiser, robust
from secagg.server.collecting import Collection, Draw, collect
from secagg.server.grouping import draw_groups
from secagg.server.network import Network, Roster
from secagg.server.opening import Answers

_log = logging.getLogger(__name__)
_MODEL, _DRAW, _COLLECTION, _SUM = "model", "round/draw", "round/collection", "round/sum/{}"


@dataclass(frozen=True)
class RoundResult:
    entry: Aggregated
    # None for a round in which no group could be used.
    update: NDArray[np.float64] | None


class Server:
    def __init__(self, ledger: Ledger, run: Run, network: Network, initial_model: Vector) -> None:
        """Start the run, or go on from where the ledger says it stopped."""
        self.ledger, self.run, self.roster = ledger, run, Roster(network, run)
        self._dtype = vector_dtype(run.manifest.arrays)
        if initial_model.shape != (run.manifest.size,):
            raise InputError("the initial model does not have the manifest's size")
        with ledger.transaction():
            if membership.join(ledger, run):
                model = initial_model.astype(self._dtype).data
                ledger.append(Started(run.hash, msgspec.Raw(run.text), digest(model)))
                ledger.remember(run.hash, _MODEL, model)

    @property
    def rounds_done(self) -> int:
        return self.ledger.last_round(Aggregated, self.run.hash) or 0

    @property
    def model(self) -> Vector:
        return np.frombuffer(self._stored(_MODEL), self._dtype)

    def run_round(self) -> RoundResult:
        number, manifest = self.rounds_done + 1, self.run.manifest
        membership.check_round(self.ledger, self.run, number)
        draw = self._draw(number, self.roster.refresh())
        collection = self._collect(draw)
        answers = Answers(collection, number, self.run, self.roster)
        groups, update = self._open(collection, answers, number)

        model = self.model
        if update is not None:
            model = optimiser.step(model, update, number, manifest)
        entry = Aggregated(
            run=self.run.hash,
            round=number,
            mechanism=manifest.terms.mechanism,
            model_before=draw.model,
            model_after=digest(model.data),
            groups=groups,
            receipts=tuple(answers.receipts),
        )
        with self.ledger.transaction():
            self.ledger.append(entry)
            self.ledger.remember(self.run.hash, _MODEL, model.data)
            self.ledger.forget(self.run.hash, "round/*")
        return RoundResult(entry, update)

    def close(self) -> None:
        """End the run, and tell every node, so that the key holders destroy their keys."""
        if self.ledger.recall(self.run.hash, _DRAW):
            # Clients may have been charged for it, so the ledger must show it.
            self.run_round()
        closing = Closing(self.run.hash, self.rounds_done, digest(self._stored(_MODEL)))
        membership.leave(self.ledger, self.run, closing.rounds, closing.model, forget="round/*")
        request = messages.encode(Close(self.ledger.signer.sign(closing)))
        done = dict(self.roster.ask(dict.fromkeys(self.roster.refresh(), request), Done))
        for name in self.run.manifest.holder_index.keys() - done.keys():
            _log.warning("key holder %r has not confirmed that it destroyed its key", name)

    def _stored(self, name: str) -> bytes:
        value = self.ledger.recall(self.run.hash, name)
        if value is None:
            raise SecaggError(f"the server's ledger is damaged: it lacks the run's {name}")
        return value

    def _draw(self, number: int, online: set[str]) -> Draw:
        if stored := self.ledger.recall(self.run.hash, _DRAW):
            return messages.decode(stored, Draw)  # type: ignore[no-any-return]
        manifest, keys = self.run.manifest, self.roster.holder_keys
        # Without enough holders nothing can be opened, so no client should pay for the round.
        can_open = len(online & keys.keys()) >= manifest.terms.threshold
        groups = draw_groups(online & manifest.member_named.keys(), manifest) if can_open else []
        draw = Draw(number, digest(self._stored(_MODEL)), groups, tuple(keys.values()))
        with self.ledger.transaction():
            self.ledger.remember(self.run.hash, _DRAW, messages.encode(draw))
        return draw

    def _collect(self, draw: Draw) -> Collection:
        if stored := self.ledger.recall(self.run.hash, _COLLECTION):
            return messages.decode(stored, Collection)  # type: ignore[no-any-return]
        model, signer = self._stored(_MODEL), self.ledger.signer
        collection, sums = collect(draw, model, self.run, signer, self.roster)
        with self.ledger.transaction():
            self.ledger.remember(self.run.hash, _COLLECTION, messages.encode(collection))
            for index, total in sums.items():
                self.ledger.remember(self.run.hash, _SUM.format(index), total.data)
        return collection

    def _open(
        self, collection: Collection, answers: Answers, number: int
    ) -> tuple[tuple[GroupRecord, ...], NDArray[np.float64] | None]:
        manifest, encoding = self.run.manifest, self.run.manifest.terms.encoding
        records, means, weights = [], [], []
        for index, headers in enumerate(map(tuple, collection.headers)):
            try:
                key = answers.key(index)
            except VerificationError as error:
                records.append(GroupRecord(index, headers, "lost", str(error)))
                continue
            ciphertext = np.frombuffer(self._stored(_SUM.format(index)), WORD)
            total = ckks.decrypt(self.run.hash, key, ciphertext)
            weight = sum(manifest.member_named[h.unverified.sender].weight for h in headers)
            if robust.is_plausible(total, len(headers), weight, encoding):
                records.append(GroupRecord(index, headers, "used"))
                means.append(encoding.decode(total) / weight)
                weights.append(weight)
            else:
                reason = "the sum is longer than honest members could make it"
                records.append(GroupRecord(index, headers, "screened", reason))
        per_side = robust.trimmed_per_side(manifest.terms.groups, manifest.server_rule.trim)
        if manifest.schedule.phase(number, manifest.terms.rounds) != "train":
            per_side = 0  # Trimming would bias counts.
        update = robust.trimmed_mean(means, weights, per_side) if means else None
        return tuple(records), update
