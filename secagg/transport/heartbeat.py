"""Telling SuperLink, in the background, that a node or the server is still there."""

import contextlib
import threading
from collections.abc import Callable

import httpx

# The least that Flower allows. SuperLink gives a node up after two of these.
INTERVAL_SECONDS = 10


class Heartbeat:
    def __init__(self, beat: Callable[[], object]) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(beat,), daemon=True)
        self._thread.start()

    def _run(self, beat: Callable[[], object]) -> None:
        while not self._stopped.wait(INTERVAL_SECONDS / 2):
            # The owner's own calls find out about a lasting failure.
            with contextlib.suppress(httpx.HTTPError):
                beat()

    def close(self) -> None:
        self._stopped.set()
        self._thread.join()
