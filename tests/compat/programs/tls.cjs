// Prints, for each URL, whether each leg has TLS.
const { Client } = require("pg");

async function legs(connectionString) {
  const client = new Client({ connectionString });
  await client.connect();
  const { rows } = await client.query("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()");
  const seen = [client.connection.stream.authorized, rows[0].ssl];
  await client.end();
  return seen;
}

Promise.all(process.argv.slice(2).map(legs)).then((seen) => console.log(JSON.stringify(seen)));
