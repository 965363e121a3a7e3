"""A throwaway Postgres for the demo, the tests and the benchmark: find or install one, run it."""
