// Uses clients/node with node-postgres, and prints what each scenario saw.
const { Client, Pool, Query } = require('pg')
const Cursor = require('pg-cursor')
const { deadlineAfter, deadlineAt, instrument, noDeadline, tag } = require('../../../clients/node')

const { DIRECT_URL, PROXY_URL } = process.env
const TEXT = 'SELECT current_query() AS text'
const SLEEP = 'SELECT pg_sleep(30)'
const BASE = 4e12
const at = (n, work) => deadlineAt(BASE + n, work)
const offset = (text) => [...text.matchAll(/deadline='(\d+)'/g)].map((found) => found[1] - BASE)
const sent = (result) => offset(result.rows[0].text)
const code = (promise) => promise.then(() => 'ok', (error) => error.code ?? error.message)
const called = (start) => new Promise((ok, fail) => start((e, value) => (e ? fail(e) : ok(value))))

/** Odd callers have a deadline of their own and even ones none. All wait for one connection. */
const crowd = (work) => Promise.all([1, 2, 3, 4, 5].map((n) => (n % 2 ? at(n, work) : work())))

async function withPool(connectionString, work) {
  const pool = instrument(instrument(new Pool({ connectionString, max: 1 })))
  try {
    return await work(pool)
  } finally {
    await pool.end()
  }
}

async function withClient(connectionString, work) {
  const client = instrument(new Client({ connectionString }))
  await at(99, () => client.connect())
  try {
    return await work(client)
  } finally {
    await client.end()
  }
}

const QUEUED = {
  'pool.query': (pool) => pool.query(TEXT),
  'pool.query callback': (pool) => called((done) => pool.query('SELECT 1', () => pool.query(TEXT, done))),
  'pool.connect': async (pool) => {
    const client = await pool.connect()
    return client.query(TEXT).finally(client.release)
  },
  'pool.connect callback': (pool) =>
    called((done) =>
      pool.connect((_, client, release) =>
        client.query('SELECT $1::int', [1], () => client.query(TEXT, (...outcome) => (release(), done(...outcome)))),
      ),
    ),
}

class Template {
  get text() {
    return TEXT
  }
}
const frozen = Object.freeze({ text: `${TEXT}, $1::int`, values: [1] })
const reused = new Query(TEXT)
const FORMS = {
  text: (client) => client.query(TEXT),
  'frozen config': (client) => client.query(frozen),
  'config with getters': (client) => client.query(new Template()),
  'callback in the config': (client) =>
    called((done) => client.query({ text: 'SELECT 1', callback: () => client.query(TEXT, done) })),
  'reused Query': (client) => new Promise((done) => client.query(reused).once('end', (all) => done([all].flat().at(-1)))),
  cursor: async (client) => ({ rows: await client.query(new Cursor(TEXT)).read(5) }),
}

async function named(client) {
  const statement = { name: 'one', text: 'SELECT 1' }
  await deadlineAfter(-1, () => client.query(statement))
  for (let n = 0; n < 10_000; n++) await at(n, () => client.query(statement))
  await client.query({ name: 'one' })
  return (await client.query('SELECT statement FROM pg_prepared_statements')).rows
}

async function stopped(client) {
  const seen = {
    text: await deadlineAfter(50, () => code(client.query(SLEEP))),
    cursor: await deadlineAfter(50, () => code(client.query(new Cursor(SLEEP)).read(1))),
  }
  await deadlineAfter(300, async () => {
    await client.query('BEGIN')
    seen.named = await code(client.query({ name: 'sleep', text: SLEEP }))
    seen.rollback = await code(client.query('ROLLBACK'))
  })
  return { ...seen, after: await code(client.query('SELECT 1')) }
}

async function poolEvents(pool) {
  const tags = new Set()
  for (const event of ['connect', 'acquire', 'release']) pool.on(event, () => tags.add(tag('')))
  pool.on('connect', (client) => client.on('notice', () => tags.add(tag(''))))
  await crowd(() => code(pool.query("DO $$BEGIN RAISE NOTICE 'n'; RAISE 'reconnect'; END$$")))
  return [...tags]
}

function refusal(work) {
  try {
    work()
  } catch (error) {
    return error.message
  }
}

async function main() {
  const seen = {}
  for (const [name, work] of Object.entries(QUEUED)) {
    seen[name] = await withPool(DIRECT_URL, (pool) => crowd(() => work(pool).then(sent)))
  }
  await withClient(DIRECT_URL, async (client) => {
    for (const [name, work] of Object.entries(FORMS)) {
      seen[name] = [await at(1, () => work(client)), await at(2, () => work(client)), await work(client)].map(sent)
    }
    seen.named = await named(client)
    seen.direct = (await deadlineAfter(-1, () => client.query('SELECT $1::text AS a', ['?']), { route: "*/ ' /*" })).rows
  })
  seen.events = await withPool(DIRECT_URL, poolEvents)
  seen.stopped = await withClient(PROXY_URL, stopped)
  seen.nested = at(5, () => [at(9, () => tag('')), at(2, () => tag('')), noDeadline(() => tag('')), tag('')]).map(offset)
  seen.untagged = tag('SELECT 1')
  seen.routes = JSON.parse(process.env.ROUTES).map((route) => deadlineAt(BASE, () => tag('SELECT 1'), { route }))
  seen.refusals = [() => deadlineAfter('2s', tag), () => deadlineAt(new Date('Friday'), tag), () => instrument(Pool)].map(refusal)
  console.log(JSON.stringify(seen))
}

main()
