"""A party's standing in one run, as its own ledger has it."""

from secagg.errors import Refusal
from secagg.ledger.entries import Closed, Joined
from secagg.ledger.store import Ledger
from secagg.protocol.manifest import Run


def join(ledger: Ledger, run: Run) -> bool:
    """Record the approval, unless it is there already. Call inside a transaction."""
    signer = ledger.signer
    if run.manifest.keys.get(signer.name) != signer.public_key:
        raise Refusal(f"the manifest does not list {signer.name!r} with this signing key")
    if ledger.last_round(Joined, run.hash) is not None:
        return False
    ledger.append(approval(run))
    return True


def approval(run: Run) -> Joined:
    terms = run.manifest.terms
    return Joined(run.hash, terms.rounds, terms.delta, terms.mechanism, terms.notices)


def is_closed(ledger: Ledger, run: Run) -> bool:
    return ledger.last_round(Closed, run.hash) is not None


def check_round(ledger: Ledger, run: Run, round_number: int) -> None:
    if is_closed(ledger, run):
        raise Refusal("the run is closed")
    if not 1 <= round_number <= run.manifest.terms.rounds:
        raise Refusal(f"round {round_number} is outside 1 to {run.manifest.terms.rounds}")


def leave(ledger: Ledger, run: Run, rounds: int, model: str, forget: str = "*") -> None:
    """Record the end, and destroy the run's working state, a holder's key included."""
    with ledger.transaction():
        if not is_closed(ledger, run):
            ledger.append(Closed(run.hash, rounds, model))
            ledger.forget(run.hash, forget)
