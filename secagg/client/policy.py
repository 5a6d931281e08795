"""A site's own limits on the manifests that it approves."""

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
    # Otherwise the operator could pick a few of the pinned holders, and need only one on its side.
    least_colluding_holders: int = 1
    # For a budget that trusts the manifest's list of members, and so its number of colluders.
    least_colluders: int = 0
    unsafe_allow_no_noise: bool = False

    def check(self, manifest: Manifest) -> None:
        for holder in manifest.holders:
            if holder.key not in self.holder_keys:
                raise Refusal(f"the site's policy does not pin the key holder {holder.name!r}")
        tolerated = manifest.terms.colluding_holders(len(manifest.holders))
        if tolerated < self.least_colluding_holders:
            raise Refusal(
                f"the run withstands {tolerated} colluding key holders, and the site's policy "
                f"asks for {self.least_colluding_holders}"
            )
        if manifest.terms.noise_multiplier == 0 and not self.unsafe_allow_no_noise:
            raise Refusal("the run adds no noise, and the site's policy refuses such runs")
        if not manifest.terms.record and manifest.terms.colluders < self.least_colluders:
            raise Refusal(
                f"the run allows for {manifest.terms.colluders} colluders, and the site's policy "
                f"asks for {self.least_colluders}"
            )
