// Uses clients/node with node-postgres, and prints what each scenario saw.
const { Client, Pool, Query } = require(process.env.PG)
const Cursor = require('pg-cursor')
const { deadlineAfter, deadlineAt, deadlineHeaders, instrument, job, noDeadline, tag } = require('../../../clients/node')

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
  const runs = process.env.PG === 'pg' ? 10_000 : 100
  for (let n = 0; n < runs; n++) await at(n, () => client.query(statement))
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

async function namedInAutocommit(client) {
  const sleep = { name: 'nap', text: 'SELECT pg_sleep($1)', values: [30] }
  const timed = (millis, ...query) => deadlineAfter(millis, () => code(client.query(...query)))
  const missing = { name: 'missing', text: 'SELECT * FROM later' }
  const seen = {
    spent: await timed(-1, sleep),
    first: await timed(50, sleep),
    again: await timed(50, sleep),
    'by name': await timed(50, { name: 'nap' }, [30]),
    callback: await deadlineAfter(50, () => code(called((done) => client.query(sleep, done)))),
    Query: await deadlineAfter(50, () => code(called((done) => client.query(new Query(sleep, undefined, done))))),
    'its own timeout': await timed(60_000, { name: 'own', text: `/*timeout='50ms'*/ ${SLEEP}` }),
    'in time': await timed(9000, { name: 'nap' }, [0]),
    'without a deadline': await code(client.query({ name: 'nap' }, [0.1])),
    'no table': await timed(9000, missing),
    'a table': await client.query('CREATE TEMP TABLE later ()').then(() => timed(9000, missing)),
    'no transaction block': await timed(9000, { name: 'vacuum', text: 'VACUUM later' }),
  }
  await client.query('BEGIN')
  await code(client.query('SELECT 1 / 0'))
  seen.rollback = await timed(9000, { name: 'rollback', text: '/* undo */ ROLLBACK' })
  const numbers = { name: 'numbers', text: 'SELECT generate_series(1, $1::int)', rowMode: 'array' }
  seen.rows = (await at(1, () => client.query(numbers, [3]))).rows
  return seen
}

/** Several requests share a client, and prepare one name at once. Older versions of pg queue them. */
async function namedInPipeline() {
  const client = instrument(new Client({ connectionString: PROXY_URL, pipeline: true }))
  await client.connect()
  const run = (millis) => deadlineAfter(millis, () => code(client.query({ name: 'shared', text: 'SELECT 1' })))
  return Promise.all([-1, 9000, -1, 9000].map(run)).finally(() => client.end())
}

/** A queue whose timer was started by a request, as one that starts with its first job is. */
async function jobs(pool) {
  const report = job(9000, async function report(argument) {
    const { rows } = await pool.query(TEXT)
    return { self: this.name, argument, text: rows[0].text, left: /deadline='(\d+)'/.exec(rows[0].text)[1] - Date.now() }
  })
  const queue = { name: 'queue', report, nap: job(50, () => code(pool.query(SLEEP)), { route: 'nap' }) }
  const queued = (work) => new Promise((done) => deadlineAfter(-1, () => setTimeout(() => done(work())), { requestId: 'old' }))
  return { ...(await queued(() => queue.report(7))), length: report.length, nap: await queued(queue.nap) }
}

function headers() {
  const now = Date.now
  Date.now = () => BASE
  const seen = {
    none: [deadlineHeaders(), at(5, () => noDeadline(deadlineHeaders)), deadlineAfter(Infinity, deadlineHeaders, { requestId: 'a' })],
    left: [250.9, 0, -5, 1e9].map((millis) => deadlineAfter(millis, deadlineHeaders)),
    ids: ['a 1', 'a\r\nb: c', '😀', 'x'.repeat(201)].map((requestId) => deadlineAfter(5, deadlineHeaders, { requestId, route: 'r', traceparent: 't' })),
  }
  Date.now = now
  return seen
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
  seen['named in autocommit'] = await withClient(PROXY_URL, namedInAutocommit)
  seen['named in a pipeline'] = await namedInPipeline()
  seen.jobs = await withPool(PROXY_URL, jobs)
  seen.headers = headers()
  seen.hints = await withClient(DIRECT_URL, async (client) => {
    const texts = []
    for (const text of JSON.parse(process.env.HINTS)) {
      for (const form of [text, { text }, new Cursor(text)]) {
        const query = at(1, () => client.query(form))
        texts.push((form.read ? await query.read(5) : (await query).rows)[0].text)
      }
    }
    return texts
  })
  seen.nested = at(5, () => [at(9, () => tag('')), at(2, () => tag('')), noDeadline(() => tag('')), tag('')]).map(offset)
  seen.untagged = tag('SELECT 1')
  seen.routes = JSON.parse(process.env.ROUTES).map((route) => deadlineAt(BASE, () => tag('SELECT 1'), { route }))
  seen.refusals = [() => deadlineAfter('2s', tag), () => deadlineAt(new Date('Friday'), tag), () => instrument(Pool)].map(refusal)
  const lookalike = { query() {}, connect() {} }
  seen.refusals.push(...[() => instrument(lookalike), () => deadlineAfter(5, Promise.resolve()), () => job('5s', tag), () => job(5)].map(refusal))
  console.log(JSON.stringify(seen))
}

main()
