"""What the server needs from a network, and who is at which address on it."""

import logging
from collections.abc import Iterable, Iterator
from typing import Protocol, TypeVar

from secagg.crypto import sealing
from secagg.crypto.signing import Signed
from secagg.errors import VerificationError
from secagg.protocol import messages
from secagg.protocol.manifest import Run
from secagg.protocol.messages import Hello, Here, HolderKey, Message, Refused

M = TypeVar("M", bound=Message)
_log = logging.getLogger(__name__)


class Network(Protocol):
    def addresses(self) -> Iterable[int]: ...

    def exchange(self, requests: dict[int, bytes]) -> Iterator[tuple[int, bytes]]:
        """Send each address its request. Give at most one reply from each, until a deadline."""


class Roster:
    """Talks to parties by name. A party's signature, not the network, says where it is."""

    def __init__(self, network: Network, run: Run) -> None:
        self._network, self._run = network, run
        self._addresses: dict[str, int] = {}
        self.holder_keys: dict[str, Signed[HolderKey]] = {}

    def refresh(self) -> set[str]:
        """Greet new nodes, and give the names of the parties that are online."""
        online = set(self._network.addresses())
        self._addresses = {name: at for name, at in self._addresses.items() if at in online}
        hello = messages.encode(Hello(self._run.hash))
        strangers = dict.fromkeys(online - set(self._addresses.values()), hello)
        for address, data in self._network.exchange(strangers):
            try:
                self._admit(address, _expect(Here, data))
            except VerificationError as error:
                _log.warning("node %d is not admitted: %s", address, error)
        return set(self._addresses)

    def _admit(self, address: int, here: Here) -> None:
        presence = messages.from_party(here.presence, self._run)
        if presence.address != address:
            raise VerificationError(f"it replays the greeting of {presence.sender!r}")
        if here.holder_key:
            key = messages.from_party(here.holder_key, self._run)
            if key.sender != presence.sender:
                raise VerificationError(f"it offers the key of {key.sender!r}")
            sealing.check_public(key.key)
            self.holder_keys[key.sender] = here.holder_key
        self._addresses[presence.sender] = address

    def ask(self, requests: dict[str, bytes], kind: type[M]) -> Iterator[tuple[str, M]]:
        """Replies as they arrive. Their content is still unverified."""
        names = {self._addresses[name]: name for name in requests if name in self._addresses}
        for at, data in self._network.exchange({at: requests[name] for at, name in names.items()}):
            try:
                reply = _expect(kind, data)
            except VerificationError as error:
                _log.warning("no usable reply from %r: %s", names[at], error)
            else:
                yield names[at], reply


def _expect(kind: type[M], data: bytes) -> M:
    reply: M | Refused = messages.decode(data, kind | Refused)
    if isinstance(reply, Refused):
        raise VerificationError(f"it refuses: {reply.reason!r:.300}")
    return reply
