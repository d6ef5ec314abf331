"""Policy comparisons, their statistics, and local search."""
