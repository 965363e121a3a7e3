// Uses clients/node with knex, Drizzle, Prisma and OpenTelemetry, and prints what each scenario saw.
const { once } = require('node:events')
const { setTimeout: sleep } = require('node:timers/promises')
const { trace } = require('@opentelemetry/api')
const { PgInstrumentation } = require('@opentelemetry/instrumentation-pg')
const { NodeTracerProvider } = require('@opentelemetry/sdk-trace-node')
const { PrismaPg } = require('@prisma/adapter-pg')
const { PrismaClient } = require('@prisma/client')
const { eq, sql } = require('drizzle-orm')
const { drizzle } = require('drizzle-orm/node-postgres')
const { integer, pgTable, text, withReplicas } = require('drizzle-orm/pg-core')
const { drizzle: drizzleOverHttp } = require('drizzle-orm/pg-proxy')
const express = require('express')
const makeKnex = require('knex')
const { Pool } = require('pg')
const client = require('../../../../clients/node')

const { deadlineAfter, deadlineAt, deadlineErrors, deadlineMiddleware, instrument, job, noDeadline, tag } = client
const config = { connectionString: process.env.PROXY_URL, max: 2 }
const BASE = 4e12
const at = (n, work) => deadlineAt(BASE + n, work)
const offset = (text) => [...text.matchAll(/deadline='(\d+)'/g)].map((found) => found[1] - BASE)
const sent = async (query) => offset([await query].flat()[0].text)
const failure = (promise) => promise.then(() => null, (error) => error.message)
const refusal = (work) => failure(Promise.resolve().then(work))

const warnings = []
process.removeAllListeners('warning').on('warning', (warning) => warnings.push(warning.message))
async function warned(work) {
  await sleep(0)
  const before = warnings.length
  const result = await work()
  await sleep(0)
  return { result, warnings: warnings.slice(before) }
}

const echo = pgTable('echo', { id: integer(), text: text() })
const slow = pgTable('slow', { id: integer() })
const items = pgTable('items', { id: integer() })

const knex = instrument(makeKnex({ client: 'pg', connection: config.connectionString, pool: { min: 0, max: 2 } }))
const db = instrument(drizzle({ connection: config, schema: { echo } }))
const prisma = instrument(instrument(new PrismaClient({ adapter: new PrismaPg(config) })).$extends({}))

const ORMS = {
  knex: {
    db: knex,
    echo: (db) => db('echo').where('id', 1),
    slow: (db) => db('slow'),
    raw: (db, text) => db.raw(text),
    insert: (db, id) => db('items').insert({ id }),
    transaction: (work) => knex.transaction(work),
  },
  drizzle: {
    db,
    echo: (db) => db.query.echo.findMany({ where: eq(echo.id, 1) }),
    slow: (db) => db.select().from(slow),
    raw: (db, text) => db.execute(sql.raw(text)),
    insert: (db, id) => db.insert(items).values({ id }),
    transaction: (work) => db.transaction(work),
  },
  prisma: {
    db: prisma,
    echo: (db) => db.echo.findUnique({ where: { id: 1 } }),
    slow: (db) => db.slow.findMany(),
    raw: (db, text) => db.$executeRawUnsafe(text),
    insert: (db, id) => db.item.create({ data: { id } }),
    transaction: (work) => prisma.$transaction(work),
  },
}

async function deadlines({ db, echo, transaction }) {
  const lazy = () => echo(db)
  return {
    // First, so that the pool opens its connections for a request that is out of time.
    'beside a spent request': await Promise.all([failure(deadlineAfter(-1, lazy)), sent(at(1, lazy))]).then((r) => r[1]),
    returned: await sent(at(1, lazy)),
    'returned by an async function': await sent(at(1, async () => lazy())),
    'in a list': await sent(Promise.all(at(1, () => [lazy()])).then((all) => all[0])),
    'in Promise.all': await sent(at(1, () => Promise.all([lazy()])).then((all) => all[0])),
    nested: await sent(at(1, () => at(9, lazy))),
    'started by catch': await sent(at(1, lazy).catch(() => null)),
    'in a transaction': await sent(at(1, () => transaction(echo))),
    'set within a transaction': await sent(transaction((tx) => at(1, () => echo(tx)))),
    'after a tighter query': await sent(at(1, () => at(0, lazy).then(lazy))),
    'in a generator': await sent(at(1, async function* () { yield lazy() }).next().then((step) => step.value)),
  }
}

async function others({ db, echo }) {
  const lazy = () => echo(db)
  return {
    crowd: await Promise.all([1, 2, 3, 4, 5].map((n) => sent(n % 2 ? at(n, lazy) : lazy()))),
    noDeadline: await at(1, async () => sent(await noDeadline(lazy))),
    job: await deadlineAfter(-1, async () => /route='lazy'/.test([await job(9000, lazy)()].flat()[0].text)),
  }
}

const REQUESTS = {
  query: ({ db, slow }) => slow(db),
  raw: ({ db, raw }) => raw(db, 'SELECT pg_sleep(30)'),
  transaction: ({ insert, slow, transaction }) => transaction(async (tx) => (await insert(tx, 1), slow(tx))),
  'late commit': ({ insert, transaction }) => transaction(async (tx) => (await insert(tx, 2), sleep(400))),
  // More of them than the pool has clients.
  'late begin': ({ echo, transaction }) => deadlineAfter(-1, () => transaction(echo)).catch((error) => {
    return Promise.allSettled([1, 2].map(() => deadlineAfter(-1, () => transaction(echo)))).then(() => Promise.reject(error))
  }),
  busy: ({ db, raw }) => raw(db, "DO $$BEGIN RAISE SQLSTATE '55P03'; END$$"),
  mistake: ({ db, raw }) => raw(db, 'SELECT 1 / 0'),
  afterwards: ({ echo, transaction }) => transaction(echo),
}

async function statuses() {
  const app = express()
  app.use(deadlineMiddleware({ timeoutMillis: 20_000 }))
  app.get('/:orm/:name', async (req, res) => res.json(await REQUESTS[req.params.name](ORMS[req.params.orm])))
  app.get('/batch', async () => await prisma.$transaction([prisma.item.create({ data: { id: 3 } }), prisma.slow.findMany()]))
  app.use(deadlineErrors())
  app.use((error, req, res, next) => res.sendStatus(500))
  const server = app.listen(0, '127.0.0.1')
  await once(server, 'listening')
  const ask = async (path, timed) => {
    const headers = timed ? { 'grpc-timeout': '150m' } : {}
    return (await fetch(`http://127.0.0.1:${server.address().port}/${path}`, { headers })).status
  }
  const seen = { batch: await ask('batch', true) }
  await Promise.all(Object.keys(ORMS).map(async (orm) => {
    seen[orm] = {}
    for (const [index, name] of Object.keys(REQUESTS).entries()) seen[orm][name] = await ask(`${orm}/${name}`, index < 4)
  }))
  return { ...seen, stored: await knex('items') }
}

async function prismaBatches() {
  const find = (id) => prisma.echo.findUnique({ where: { id } })
  const both = (first, second) => Promise.allSettled([deadlineAfter(first, async () => find(1)), deadlineAfter(second, async () => find(2))])
  const pair = (n) => at(n, () => prisma.$transaction([find(1), prisma.echo.findFirst()]))
  const joined = await at(1, () => Promise.all([find(1), find(2)]))
  return {
    'spent first': (await both(-1, 9000)).map(({ status }) => status),
    'spent last': (await both(9000, -1)).map(({ status }) => status),
    'one request is still joined': joined[0].text === joined[1].text && / IN \(/.test(joined[0].text),
    'unlike queries': await Promise.all([at(1, () => find(1)), at(2, () => prisma.echo.findUnique({ where: { id: 1 }, select: { text: true } }))].map(sent)),
    transactions: await Promise.all([pair(1), pair(2)].map(sent)),
    'interactive transactions': await Promise.all([1, 2].map((n) => sent(at(n, () => prisma.$transaction(ORMS.prisma.echo))))),
    'a list of two scopes': await sent(prisma.$transaction([at(2, () => prisma.echo.findFirst()), at(1, () => find(1))])),
  }
}

async function staysLazy() {
  const shared = knex('echo')
  at(1, () => knex('items').insert({ id: 4 }))
  return {
    knex: await sent(at(1, () => knex('echo')).where('id', 2).first()),
    drizzle: await sent(at(1, () => db.select().from(echo)).where(eq(echo.id, 2))),
    shared: [await sent(at(1, () => shared)), await sent(shared)],
    stored: await knex('items'),
  }
}

async function namedStatements() {
  const prepared = db.select().from(slow).prepare('slow')
  const named = instrument(new PrismaClient({ adapter: new PrismaPg(config, { statementNameGenerator: () => 'slow' }) }))
  const twice = async (work) => [await failure(deadlineAfter(100, work)), await deadlineAfter(100, work).catch((error) => error)][1]
  const [fromDrizzle, fromPrisma] = await Promise.all([twice(() => prepared.execute()), twice(() => named.slow.findMany())])
  return [fromDrizzle.cause.code, fromPrisma.meta.driverAdapterError.cause.code]
}

async function setUps() {
  const pool = () => instrument(new Pool({ ...config, max: 1 }))
  const afterCreate = (connection, done) => done(null, instrument(connection))
  const hookedByPool = makeKnex({ client: 'pg', connection: config.connectionString, pool: { afterCreate } })
  const replicated = instrument(withReplicas(drizzle({ connection: config }), [drizzle({ connection: config })]))
  const used = new PrismaClient({ adapter: new PrismaPg(config) })
  await used.$connect()
  return {
    "knex's afterCreate": await warned(() => sent(at(1, () => hookedByPool('echo')))),
    "Drizzle's replicas": await warned(() => sent(at(1, () => replicated.select().from(echo)))),
    'Prisma and its pool': await warned(() => sent(at(1, () => instrument(new PrismaClient({ adapter: new PrismaPg(pool()) })).echo.findFirst()))),
    "only Prisma's pool": await warned(() => sent(at(1, () => new PrismaClient({ adapter: new PrismaPg(pool()) }).echo.findFirst()))),
    "only Drizzle's pool": await warned(async () => {
      const bare = drizzle(pool())
      const read = () => bare.transaction((tx) => tx.select().from(echo))
      await failure(deadlineAfter(-1, read))
      return sent(at(1, read))
    }),
    refusals: await Promise.all([
      refusal(() => instrument(makeKnex({ client: 'mysql' }))),
      refusal(() => instrument(drizzleOverHttp(() => ({ rows: [] })))),
      refusal(() => instrument(new PrismaClient({ adapter: { provider: 'postgres', adapterName: 'another' } }))),
      refusal(() => instrument(Object.assign(new PrismaClient({ adapter: new PrismaPg(config) }), { _requestHandler: {} }))),
      refusal(() => instrument(used).echo.findFirst()),
    ]),
  }
}

async function traces() {
  const traced = (work) => trace.getTracer('test').startActiveSpan('span', async (span) => {
    const { traceId, spanId } = span.spanContext()
    return { active: `00-${traceId}-${spanId}-01`, sent: /traceparent='(.*?)'/.exec(await work())?.[1] ?? null }
  })
  const seen = { 'switched off': await traced(() => at(1, () => tag(''))) }
  const names = []
  new NodeTracerProvider({ spanProcessors: [{ onStart: (span) => names.push(span.name), onEnd() {} }] }).register()
  const pool = instrument(new Pool({ ...config, max: 1 }))
  const queries = [() => pool.query('SELECT * FROM echo').then(({ rows }) => rows), ...Object.values(ORMS).map((orm) => () => orm.echo(orm.db))]
  seen.crowd = await Promise.all(queries.flatMap((query) => [1, 2, 3].map(() => traced(async () => [await at(1, query)].flat()[0].text))))
  const middleware = deadlineMiddleware({ timeoutMillis: 9000 })
  const req = { headers: { traceparent: `00-${'a'.repeat(32)}-${'b'.repeat(16)}-01` } }
  seen.request = await new Promise((done) => middleware(req, null, () => done(traced(() => tag('')))))
  seen.given = await traced(() => deadlineAfter(9000, () => tag(''), { traceparent: 'given' }))
  seen.stopped = await traced(() => deadlineAfter(50, () => failure(knex('slow')).then(() => tag(''))))
  new PgInstrumentation()
  require('pg/lib/client') // It patches a module when that is next required.
  const watched = instrument(new Pool(config))
  const late = (sql) => deadlineAfter(-1, () => watched.query(sql)).catch((error) => error.code)
  seen.late = [await late('SELECT 1'), await late({ text: 'BEGIN;' })]
  seen.names = names.filter((name) => name.startsWith('pg.query')).map((name) => name.split(' ')[0])
  return seen
}

async function main() {
  const seen = {}
  for (const [name, orm] of Object.entries(ORMS)) seen[name] = { deadlines: await deadlines(orm), ...(await others(orm)) }
  seen.hint = (await at(1, () => knex('echo').hintComment('SeqScan(echo)').first())).text
  for (const scenario of [statuses, prismaBatches, staysLazy, namedStatements, setUps, traces]) seen[scenario.name] = await scenario()
  seen.warnings = warnings.filter((message) => message.startsWith('pgdeadline'))
  process.stdout.write(JSON.stringify(seen), () => process.exit())
}

main()
