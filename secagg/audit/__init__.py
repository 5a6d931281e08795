"""The ledger verifier and the report."""
