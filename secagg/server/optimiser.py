"""FedAvg's step. A falling rate averages out the noise of the last rounds."""

import numpy as np
from numpy.typing import NDArray

from secagg.protocol.arrays import Vector
from secagg.protocol.manifest import Manifest


def step(
    model: Vector, update: NDArray[np.float64], round_number: int, manifest: Manifest
) -> Vector:
    rule = manifest.server_rule
    progress = (round_number - 1) / max(manifest.terms.rounds - 1, 1)
    rate = rule.learning_rate * (1 - progress * (1 - rule.final_rate_share))
    return (model + rate * update).astype(model.dtype)
