"""Tools: their definition, validation and guarded execution."""
