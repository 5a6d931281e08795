"""One whole private round on an array, in this process."""

import math
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import ValidationError

from secagg.client.site import Trainer
from secagg.errors import InputError, SecaggError
from secagg.privacy.budget import Budget
from secagg.protocol.arrays import describe
from secagg.protocol.manifest import ServerRule
from secagg.protocol.terms import MOST_MEMBERS, Terms
from secagg.server.rounds import Server
from secagg.settings import list_problems, problems_in
from secagg.study.federation import DirectNetwork, Federation

_HOLDERS, _THRESHOLD = 4, 3
# A manifest needs a delta. It plays no part in the round, and no epsilon is reported.
_DELTA = 1e-5


@dataclass(frozen=True)
class PrivateMean:
    mean: NDArray[np.float64]
    # The most that one client sent: its ciphertext, sealed key shares and signed header.
    upload_bytes: int


def private_mean(
    updates: ArrayLike,
    *,
    clip_norm: float,
    noise_multiplier: float,
    weights: ArrayLike | None = None,
) -> PrivateMean:
    """The weighted mean of the rows of `updates`, each clipped, noised and encrypted.

    The clients form one group, with no dropout and no colluder, under 3 of 4 key holders. Weights
    are public, and are scaled so that the largest is 1. The weighted sum carries Gaussian noise of
    deviation `noise_multiplier * clip_norm`. A row with NaN or infinity counts as zeros.
    """
    rows = _real_numbers(updates, "updates")
    if rows.ndim != 2 or rows.size == 0:
        raise InputError(f"updates must be a clients-by-values array, not of shape {rows.shape}")
    clients = len(rows)
    if clients > MOST_MEMBERS:
        raise InputError(f"updates has {clients:,} clients, and the limit is {MOST_MEMBERS:,}")
    shares = np.ones(clients) if weights is None else _real_numbers(weights, "weights")
    if shares.shape != (clients,) or not np.all(np.isfinite(shares) & (shares > 0)):
        raise InputError(f"weights must be {clients} positive, finite numbers, one for each client")
    try:
        terms = Terms(
            rounds=1,
            clip_norm=clip_norm,
            noise_multiplier=noise_multiplier,
            delta=_DELTA,
            groups=1,
            smallest_group=clients,
            largest_group=clients,
            colluders=0,
            threshold=_THRESHOLD,
        )
    except ValidationError as error:
        raise InputError(list_problems("the arguments", problems_in(error))) from None

    model = np.zeros(rows.shape[1], np.float32)
    federation = Federation.create(
        terms,
        {f"client-{index}": float(weight) for index, weight in enumerate(shares)},
        _HOLDERS,
        server_rule=ServerRule(),
        task={},
        arrays=describe([model]),
    )
    with closing(federation):
        network = DirectNetwork(federation.nodes(Budget(math.inf, _DELTA), map(_giving, rows)))
        result = Server(federation.server, federation.run, network, model).run_round()
    if result.update is None:
        raise SecaggError(f"the round failed: {result.entry.groups[0].reason}")
    return PrivateMean(result.update, max(network.most_sent[_HOLDERS:]))


def _giving(row: NDArray[Any]) -> Trainer:
    return lambda _round, _model: row


def _real_numbers(values: ArrayLike, name: str) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"the rows of {name} differ in length") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not {array.dtype}")
    return array
