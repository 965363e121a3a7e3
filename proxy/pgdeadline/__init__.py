"""A Postgres proxy that stops queries when their deadline passes or their client leaves."""
