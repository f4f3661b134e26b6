"""What leaves the process for people to watch: traces, logs and metrics, masked."""
