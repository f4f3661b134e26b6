"""The nodes of an agent's graph, a file each."""
