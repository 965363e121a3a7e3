"""What the proxy reads from SQL text: its tags and what kind of statement it is."""
