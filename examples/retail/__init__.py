"""A shop's support agent. See README.md."""
