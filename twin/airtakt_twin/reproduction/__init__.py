"""The experiments of both papers on the twin, and their published results."""
