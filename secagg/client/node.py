"""A party on the network: a site, a key holder, or both. Bytes in, bytes out."""

import logging

from secagg.client.holder import Holder
from secagg.client.policy import Policy
from secagg.client.record_level import Contributions
from secagg.client.site import Site, Trainer
from secagg.errors import Refusal, VerificationError
from secagg.ledger import membership
from secagg.ledger.store import Ledger
from secagg.protocol import messages
from secagg.protocol.manifest import Run
from secagg.protocol.messages import Close, Done, Hello, Here, Open, Presence, Refused, Train

_log = logging.getLogger(__name__)


class Node:
    def __init__(
        self,
        ledger: Ledger,
        run: Run,
        training: tuple[Policy, Trainer | Contributions] | None = None,
    ) -> None:
        """Take each role that the manifest gives this party. A site needs `training`."""
        self.ledger, self.run, self.name = ledger, run, ledger.signer.name
        if self.name in run.manifest.member_named and training is None:
            raise Refusal(f"{self.name!r} is a member of this run, so it needs a policy and data")
        # The site goes first: its policy must pass before the approval is recorded.
        self._site = Site(ledger, run, *training) if training else None
        holds_keys = training is None or self.name in run.manifest.holder_index
        self._holder = Holder(ledger, run) if holds_keys else None

    @property
    def finished(self) -> bool:
        return membership.is_closed(self.ledger, self.run)

    def handle(self, data: bytes, address: int) -> bytes:
        try:
            return self._dispatch(messages.decode(data, messages.Request), address)
        except (Refusal, VerificationError) as error:
            _log.warning("%r refuses a request: %s", self.name, error)
            return messages.encode(Refused(str(error)))
        except Exception as error:
            # The text of an unforeseen error could hold anything, so it stays here.
            _log.error("%r cannot answer: %s", self.name, error)
            return messages.encode(Refused("the node failed; its own log has the cause"))

    def _dispatch(self, request: messages.Request, address: int) -> bytes:
        match request:
            case Hello(run=self.run.hash):
                presence = self.ledger.signer.sign(Presence(self.run.hash, self.name, address))
                key = self._holder.signed_key() if self._holder else None
                return messages.encode(Here(presence, key))
            case Hello():
                raise Refusal("the node has not approved this run")
            case Train() if self._site:
                return self._site.reply(request)
            case Open() if self._holder:
                return self._holder.answer(request)
            case Close():
                closing = messages.from_server(request.closing, self.run)
                membership.leave(self.ledger, self.run, closing.rounds, closing.model)
                return messages.encode(Done())
        raise Refusal("the node does not have that role in this run")
