"""secagg audit"""

import re
from pathlib import Path

from secagg.audit import verifier
from secagg.audit.wording import LIMITS, guarantee
from secagg.cli.printing import print_json, print_paragraph, print_rows
from secagg.errors import InputError, VerificationError
from secagg.privacy.accounting import format_epsilon


def verify(ledger: Path, manifest: str, as_json: bool) -> None:
    manifest = manifest.strip().lower()
    if not re.fullmatch("[0-9a-f]{64}", manifest):
        raise InputError("--manifest takes the manifest's SHA-256 hash: 64 hexadecimal digits")
    try:
        with ledger.open("rb") as lines:
            audit = verifier.verify(lines, manifest)
    except OSError as error:
        raise InputError(f"cannot read the ledger {ledger}: {error.strerror}") from None
    except VerificationError as error:
        if as_json:
            print_json({"verified": False, "error": str(error)})
        raise
    figures = audit.figures()
    if as_json:
        print_json({"verified": True} | figures | {"limits": LIMITS})
        return
    print("The ledger is verified.\n")
    terms, holders = audit.run.manifest.terms, audit.run.manifest.holders
    print_paragraph(" ".join(dict.fromkeys([*guarantee(terms, len(holders)), *terms.notices])))
    print()
    most = max(audit.answered.values(), default=0)
    print_rows(
        {
            "Rounds": figures["rounds"],
            "Clients": figures["clients"],
            "Most epsilon spent": f"{format_epsilon(audit.spent(most))}, in {most} round(s)",
            "  if all collude": format_epsilon(audit.spent(most, "all")),
            "Groups not used": figures["groups_not_used"],
            "Final model": audit.model,
            "Last entry": audit.head,
        }
    )
    print()
    print_paragraph(" ".join(LIMITS))
