"""One connection as a state machine: bytes, closes and timers in; writes and cancels out."""
