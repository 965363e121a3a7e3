"""The Postgres wire protocol: messages, framing and errors."""
