"""The TR 38.901 channel model and the NR tables, precomputed before the first slot."""
