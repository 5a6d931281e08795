"""A site's own limits, which hold whatever the operator writes in a manifest."""

from collections.abc import Set
from dataclasses import dataclass

from secagg.errors import Refusal
from secagg.privacy.budget import Budget
from secagg.protocol.manifest import Manifest


@dataclass(frozen=True)
class Policy:
    budget: Budget
    # Signing keys that the site got from the holders themselves. The operator could invent others.
    holder_keys: Set[str]
    # The operator could invent members too, and then state that none of them colludes.
    least_colluders: int = 0
    unsafe_allow_no_noise: bool = False

    def check(self, manifest: Manifest) -> None:
        for holder in manifest.holders:
            if holder.key not in self.holder_keys:
                raise Refusal(f"the site's policy does not pin the key holder {holder.name!r}")
        if manifest.terms.noise_multiplier == 0 and not self.unsafe_allow_no_noise:
            raise Refusal("the run adds no noise, and the site's policy refuses such runs")
        if manifest.terms.colluders < self.least_colluders:
            raise Refusal(
                f"the run allows for {manifest.terms.colluders} colluders, and the site's policy "
                f"asks for {self.least_colluders}"
            )
