"""One connection and its budgets: bytes, closes and timers in; writes and cancels out."""
