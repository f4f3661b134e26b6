"""SQL is the only truth: runs, requests, the ledger, events, checkpoints and memories."""
