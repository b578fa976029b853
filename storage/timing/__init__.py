"""Time: the one rule for steps, and observables seen as grids or as events."""
