"""Filling a client's vector for a round. The site then clips and noises it, whatever it holds."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from secagg.client.site import Trainer
from secagg.privacy import adaptive
from secagg.protocol.arrays import Vector
from secagg.protocol.manifest import Manifest
from secagg.protocol.schedule import Phase

# Gives the change to the weights in a training round, and else a statistic of norm at most 1.
Work = Callable[[Phase, int, Vector], Vector]


def scheduled(manifest: Manifest, work: Work) -> Trainer:
    slots, clip_norm = manifest.slots, manifest.terms.clip_norm

    def fill(round_number: int, model: Vector) -> NDArray[np.float64]:
        phase = manifest.schedule.phase(round_number, manifest.terms.rounds)
        result, update = work(phase, round_number, model).astype(np.float64), np.zeros(len(model))
        if phase != "train":
            result *= manifest.terms.statistic_scale(len(model))
        elif manifest.schedule.adaptive_clipping:
            result /= adaptive.clip_factor(model[slots.clip].item())
            length = float(np.linalg.norm(result)) / clip_norm
            result *= adaptive.UPDATE_SHARE / max(length, 1)
            # A client with nothing to learn from has no view on the norm.
            vote = 0 if length == 0 else 1 if length <= 1 else -1
            update[slots.clip] = vote * adaptive.VOTE_SHARE * clip_norm
        update[slots.of(phase)] = result
        return update

    return fill
