"""From a config and a number of clients to a run's terms and costs, without touching data."""

import math
from dataclasses import dataclass
from typing import Any, Self

from pydantic import ValidationError

from secagg.config import Config
from secagg.errors import InputError
from secagg.privacy.accounting import finite_or_none, noise_multiplier_for
from secagg.protocol import sizes
from secagg.protocol.manifest import MOST_MEMBERS, Terms
from secagg.server.robust import trimmed_per_side
from secagg.settings import list_problems, problems_in

# Five groups let the default trim drop one from each end.
_MOST_DEFAULT_GROUPS = 5
_LEAST_DEFAULT_SIZE = 5
# Bounds on `noise_to_signal`. benchmarks/households.py runs on both sides of them.
_AFFORDABLE, _SWAMPED = 0.8, 1.5


@dataclass(frozen=True)
class Plan:
    config: Config
    clients: int
    terms: Terms

    @classmethod
    def make(cls, config: Config, clients: int) -> Self:
        if clients > MOST_MEMBERS:
            raise InputError(f"there are {clients:,} clients, and the limit is {MOST_MEMBERS:,}")
        size = config.aggregation.group_size
        if clients == 1 and size != 1:
            raise InputError(
                "there is only one client, so the server would see its update; set "
                "aggregation.group_size=1 to accept that"
            )
        if size is not None:
            if size > clients:
                raise InputError(f"aggregation.group_size is {size}, with only {clients} clients")
            return cls._with_groups(config, clients, clients // size)
        for groups in range(min(_MOST_DEFAULT_GROUPS, clients // _LEAST_DEFAULT_SIZE), 1, -1):
            try:
                plan = cls._with_groups(config, clients, groups)
            except InputError:
                continue  # Larger groups may hold the stated colluders.
            if plan.noise_to_signal <= _AFFORDABLE:
                return plan
        return cls._with_groups(config, clients, 1)

    @classmethod
    def _with_groups(cls, config: Config, clients: int, groups: int) -> Self:
        privacy, rounds, size = config.privacy, config.training.rounds, clients // groups
        # Dropouts alone never make a group of one.
        smallest = max(size - math.floor(size * config.aggregation.dropout), min(size, 2))
        try:
            terms = Terms(
                rounds=rounds,
                clip_norm=privacy.clip_norm,
                noise_multiplier=noise_multiplier_for(privacy.epsilon, privacy.delta, rounds),
                delta=privacy.delta,
                groups=groups,
                smallest_group=smallest,
                largest_group=math.ceil(clients / groups),
                colluders=(smallest - 1) // 2 if privacy.colluders is None else privacy.colluders,
                threshold=config.federation.needed,
            )
        except ValidationError as error:
            raise InputError(list_problems("the privacy settings", problems_in(error))) from None
        return cls(config, clients, terms)

    @property
    def noise_to_signal(self) -> float:
        """The noise's norm in the mean update, averaged over all rounds, in clip norms."""
        terms = self.terms
        variance = terms.noise_multiplier**2 / (terms.honest * self.clients * terms.rounds)
        return math.sqrt(variance * self.config.task.parameters)

    @property
    def trimmed(self) -> int:
        return trimmed_per_side(self.terms.groups, self.config.aggregation.trim)

    @property
    def warnings(self) -> list[str]:
        terms, warnings = self.terms, list(self.terms.notices)
        if self.noise_to_signal > _SWAMPED:
            warnings.append(
                "Noise will swamp the signal. Use more clients, larger groups, a smaller model or "
                "a higher epsilon."
            )
        if terms.groups == 1:
            warnings.append(
                "With one group nothing is trimmed, and one bad client can halt the run."
            )
        elif not self.trimmed:
            warnings.append(f"With {terms.groups} groups nothing is trimmed.")
        if terms.smallest_group == self.clients:
            warnings.append("No outage is tolerated: a round needs every client.")
        if terms.noise_multiplier and terms.delta * self.clients >= 1:
            warnings.append("Delta should be well under one divided by the number of clients.")
        return warnings

    def figures(self) -> dict[str, Any]:
        terms, holders = self.terms, self.config.federation.holders
        parameters = self.config.task.parameters
        return {
            "clients": self.clients,
            "unit": "client",
            "parameters": parameters,
            **terms.model_dump(),
            "epsilon": finite_or_none(terms.epsilon("stated")),
            "epsilon_if_all_collude": finite_or_none(terms.epsilon("all")),
            "client_noise_multiplier": terms.noise_multiplier / math.sqrt(terms.honest),
            "noise_to_signal": self.noise_to_signal,
            "noise_cost_of_groups": math.sqrt(terms.groups),
            "dropouts_per_group": self.clients // terms.groups - terms.smallest_group,
            "trimmed_per_side": self.trimmed,
            "holders": holders,
            "holders_down": holders - terms.threshold,
            "holders_colluding": terms.colluding_holders(holders),
            "upload_bytes": sizes.upload_bytes(parameters, holders, terms.threshold),
            "download_bytes": sizes.download_bytes(4 * parameters, holders),
            "warnings": self.warnings,
        }
