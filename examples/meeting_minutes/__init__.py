"""A transcript in, checked minutes out: a LangGraph graph of one's own, run as a `Workflow`."""
