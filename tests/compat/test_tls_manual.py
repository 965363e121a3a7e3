"""The Node example of docs/tls.md, as printed."""

import httpx
import trustme

from tests.compat.runtimes import node_modules
from tests.manual.helpers import Started, block

SERVER = """
const { Client } = require("pg");

const server = require("http").createServer(async (request, response) => {
  const connectionString = process.env.DATABASE_URL;
  const { hostname: host, port, username: user, pathname } = new URL(connectionString);
  const verifying = { host, port, user, database: pathname.slice(1), ssl: true };
  const client = new Client(request.url === "/verifying" ? verifying : { connectionString });
  try {
    await client.connect();
    const { rows } = await client.query("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()");
    const late = await client.query("SELECT pg_sleep(5) /*timeout='10ms'*/").catch((e) => e);
    const trusted = client.connection.stream.authorized === true;
    response.end(JSON.stringify([trusted, rows[0].ssl, late.code]));
  } catch (error) {
    response.end(JSON.stringify(error.message));
  }
  await client.end();
});
server.listen(0, "127.0.0.1", () => console.log(`port ${server.address().port}`));
"""


def ask_the_server(postgres, authority, folder):
    authority.cert_pem.write_to_path(folder / "ca.pem")
    (folder / "server.js").write_text(SERVER)
    ours = f"scram_user@127.0.0.1:{postgres.port}/postgres"
    command = block("tls.md", "server.js").replace("app@db.example.com/shop", ours)
    env = {"NODE_PATH": str(node_modules()), "PGPASSWORD": postgres.password}
    with Started(command, folder, r"port (\d+)\n", **env) as app:
        urls = [f"http://127.0.0.1:{app.port}{path}" for path in ("/", "/verifying")]
        return [httpx.get(url, timeout=20, trust_env=False).json() for url in urls]


def test_postgres_is_reached_over_tls_and_node_trusts_the_proxy(shared_postgres, tmp_path):
    postgres = shared_postgres("system")
    by_url, verifying = ask_the_server(postgres, postgres.ca, tmp_path)
    assert by_url == [False, True, "57014"]  # it asks for no TLS on loopback
    assert verifying == [True, True, "57014"]


def test_the_proxy_verifies_postgres(shared_postgres, tmp_path):
    errors = ask_the_server(shared_postgres("system"), trustme.CA(), tmp_path)
    assert all("pgdeadline" in error and "certificate" in error for error in errors), errors
