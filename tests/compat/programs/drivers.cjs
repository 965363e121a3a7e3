// Runs each scenario on a connection of its own, and prints what the driver showed the app.
const { setTimeout: sleep } = require("node:timers/promises");
const pg = require("pg");
const Cursor = require("pg-cursor");

const { DIRECT_URL, PROXY_URL } = process.env;
const ROOMY = "/*timeout='10min'*/ ";
const RUNAWAY = "/*timeout='100ms'*/ SELECT pg_sleep(30)";
const TABLE = "CREATE TEMP TABLE items (id int PRIMARY KEY, name text)";
const INSERT = "INSERT INTO items VALUES ($1, $2)";
const IDS = "SELECT id FROM items ORDER BY id";
const PID = "SELECT pg_backend_pid() AS pid";
const observer = new pg.Client(DIRECT_URL);

const outcome = (work) => work.then(() => "ok", (error) => error.code ?? error.message);
const failure = (work) => work.then(() => "ok", (e) => [e.code, e.message, e.position]);
const past = () => `/*deadline='${Date.now() - 1000}'*/`;

async function rolledBack(pid) {
  const idle = "SELECT FROM pg_stat_activity WHERE pid = $1 AND state = 'idle'";
  while (!(await observer.query(idle, [pid])).rowCount) await sleep(10);
}

async function withPg(url, work) {
  const client = new pg.Client(url);
  await client.connect();
  try {
    await client.query(TABLE);
    return await work(client);
  } finally {
    await client.end();
  }
}

async function withPostgresJs(url, work, options) {
  // An ES module, and `import` alone does not look in NODE_PATH.
  const { default: postgres } = await import(require.resolve("postgres"));
  const sql = postgres(url, { max: 1, ...options });
  try {
    await sql.unsafe(TABLE);
    return await work(sql);
  } finally {
    await sql.end();
  }
}

const ordinary = {
  pg: (url, tag) =>
    withPg(url, async (client) => {
      const seen = [];
      const ask = async (text, values, name) => {
        const { command, rowCount, rows } = await client.query({ text: tag + text, values, name });
        seen.push([command, rowCount, rows]);
      };
      for (let id = 1; id <= 3; id++) await ask(INSERT, [id, `é /*timeout=0ms*/ ${id}`], "add");
      await ask("BEGIN");
      await ask("SAVEPOINT a");
      seen.push(await failure(ask(INSERT, [1, "again"], "add")));
      await ask("ROLLBACK TO a");
      await ask("UPDATE items SET name = NULL WHERE id = 2");
      await ask("COMMIT");
      seen.push(await failure(ask("SELECT 'é', nope")));
      await ask("SELECT *, $1::bytea AS raw FROM items ORDER BY id", [Buffer.from([0, 255])]);
      const cursor = client.query(new Cursor(tag + "SELECT generate_series(1, $1::int)", [10]));
      for (let page = 0; page < 3; page++) seen.push(await cursor.read(3));
      await cursor.close();
      await ask(IDS);
      return seen;
    }),
  "postgres.js": (url, tag) => postgresJsWork(url, tag, true),
  "postgres.js unprepared": (url, tag) => postgresJsWork(url, tag, false),
};

function postgresJsWork(url, tag, prepare) {
  const work = async (sql) => {
    const ask = (on, text, values = []) => on.unsafe(tag + text, values, { prepare });
    const seen = await Promise.all([1, 2, 3].map((id) => ask(sql, `${INSERT} RETURNING *`, [id, "é"])));
    await sql.begin(async (tx) => {
      seen.push(await failure(tx.savepoint((inner) => ask(inner, INSERT, [1, "again"]))));
      await Promise.all([4, 5].map((id) => ask(tx, INSERT, [id, null])));
    });
    seen.push(await failure(ask(sql, "SELECT 'é', nope")));
    for await (const page of ask(sql, "SELECT generate_series(1, $1::int)", [10]).cursor(3))
      seen.push(page);
    seen.push(await ask(sql, IDS));
    return seen;
  };
  return withPostgresJs(url, work, { prepare });
}

const pgIdle = (between) =>
  withPg(PROXY_URL, async (client) => {
    const { pid } = (await client.query(PID)).rows[0];
    await client.query("BEGIN");
    await client.query(INSERT, [1, "lost"]);
    await client.query(past());
    await rolledBack(pid);
    if (between) await outcome(client.query(INSERT, [3, "late"]));
    const commit = await outcome(client.query("COMMIT"));
    await client.query(INSERT, [2, "next"]);
    return { commit, stored: (await client.query(IDS)).rows.map((row) => row.id) };
  });

const postgresJsIdle = (between) =>
  withPostgresJs(PROXY_URL, async (sql) => {
    const [{ pid }] = await sql.unsafe(PID);
    const commit = await outcome(
      sql.begin(async (tx) => {
        await tx`INSERT INTO items VALUES (${1}, 'lost')`;
        await tx.unsafe(past());
        await rolledBack(pid);
        if (between) await outcome(tx.savepoint((inner) => inner.unsafe(INSERT, [3, "late"])));
      }),
    );
    await sql`INSERT INTO items VALUES (${2}, 'next')`;
    return { commit, stored: (await sql.unsafe(IDS)).map((row) => row.id) };
  });

const pgStopped = (work) =>
  withPg(PROXY_URL, async (client) => {
    const pid = async () => (await client.query(PID)).rows[0].pid;
    const before = await pid();
    return { error: await outcome(work(client)), sameBackend: before === (await pid()) };
  });

const postgresJsStopped = (work) =>
  withPostgresJs(PROXY_URL, async (sql) => {
    const pid = async () => (await sql.unsafe(PID))[0].pid;
    const before = await pid();
    return { error: await outcome(work(sql)), sameBackend: before === (await pid()) };
  });

const scenarios = {
  "budget pg simple": () => pgStopped((client) => client.query(RUNAWAY)),
  "budget pg extended": () => pgStopped((client) => client.query(`${RUNAWAY}, $1::int`, [1])),
  "budget pg-cursor": () => pgStopped((client) => client.query(new Cursor(RUNAWAY)).read(1)),
  "budget postgres.js": () => postgresJsStopped((sql) => sql.unsafe(`${RUNAWAY}, $1::int`, [1])),
  "budget postgres.js transaction": () =>
    postgresJsStopped((sql) => sql.begin((tx) => tx.unsafe(RUNAWAY))),
  "budget postgres.js pipeline": () =>
    postgresJsStopped(async (sql) => {
      const [slow, quick] = [outcome(sql.unsafe(RUNAWAY)), sql`SELECT 1`.execute()];
      await quick;
      throw { code: await slow };
    }),
  query_timeout: () =>
    pgStopped((client) =>
      client.query({ text: "/*timeout='500ms'*/ SELECT pg_sleep(600)", query_timeout: 20 }),
    ),
  "idle pg": () => pgIdle(false),
  "idle pg, error caught": () => pgIdle(true),
  "idle postgres.js": () => postgresJsIdle(false),
  "idle postgres.js, error caught": () => postgresJsIdle(true),
  "idle cursor": () =>
    withPg(PROXY_URL, async (client) => {
      const sql = `/*deadline='${Date.now() + 500}'*/ SELECT generate_series(1, 10)`;
      const cursor = client.query(new Cursor(sql));
      const first = await cursor.read(1);
      const state = "SELECT 1 FROM pg_stat_activity WHERE pid = $1 AND state = 'idle'";
      while (!(await observer.query(state, [client.processID])).rowCount);
      const error = await outcome(cursor.read(1));
      return { rows: first.length, error, next: (await client.query("SELECT 1 AS n")).rows };
    }),
};
for (const [name, work] of Object.entries(ordinary))
  for (const [kind, tag] of [["untagged", ""], ["tagged", ROOMY]])
    scenarios[`ordinary ${name} ${kind}`] = async () => ({
      direct: await work(DIRECT_URL, tag),
      proxied: await work(PROXY_URL, tag),
    });

(async () => {
  await observer.connect();
  const results = {};
  for (const [name, scenario] of Object.entries(scenarios))
    results[name] = await scenario().catch((error) => ({ crashed: error.stack }));
  await observer.end();
  console.log(JSON.stringify(results));
})();
