"""What `waypost demo` runs: a small shop, its support agent, and a process that is killed."""
