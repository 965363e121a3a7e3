"""What any Postgres proxy needs: a login, the client's requests, and the server's replies."""
