"""What is stored of a stage beside its ledger, and where."""
