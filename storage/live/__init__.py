"""Recordings that are still being made: their batches, and the journal that keeps them until the end."""
