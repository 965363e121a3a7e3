// An Express app on clients/node. Prints its port.
const express = require(process.env.EXPRESS)
const { Pool } = require(process.env.PG)
const { deadlineAfter, deadlineErrors, deadlineHeaders, deadlineMiddleware, instrument, tag } = require('../../../clients/node')

const pool = instrument(new Pool({ connectionString: process.env.DATABASE_URL }))
const app = express()
const tags = (req, res) => res.json(tag(''))
// Express 4 does not look at what a handler returns.
const handler = (work) => (req, res, next) => work(req, res).catch(next)
const run = (sql) => handler(async (req, res) => res.json((await pool.query(sql)).rows))

// Calls `next` for two requests from the second one's context, as a store with one connection can.
const waiting = []
function inPairs(req, res, next) {
  if (waiting.push(next) === 2) for (const resume of waiting.splice(0)) resume()
}

app.use(deadlineMiddleware({ timeoutMillis: 20_000, header: 'X-Timeout' }))
app.get('/fast', run('SELECT 1 AS one'))
app.get('/slow', deadlineMiddleware({ timeoutMillis: 400 }), run('SELECT pg_sleep(30) AS express'))
app.get('/lost', run('SELECT pg_terminate_backend(pg_backend_pid())'))
app.get('/raise/:code', handler(async (req) => {
  const error = await pool.query(`DO $$BEGIN RAISE SQLSTATE '${req.params.code.slice(0, 5)}'; END$$`).catch((e) => e)
  throw req.query.wrapped ? new Error('an ORM failed', { cause: error }) : error
}))
app.get('/patient', run('SELECT pg_sleep(30) AS express'))
app.get('/relay/:port', deadlineMiddleware({ timeoutMillis: 1000 }), handler(async (req, res) => {
  await pool.query('SELECT pg_sleep(0.3)')
  res.sendStatus((await fetch(`http://127.0.0.1:${Number(req.params.port)}/patient`, { headers: deadlineHeaders() })).status)
}))
app.get('/paired', inPairs, deadlineMiddleware({ timeoutMillis: 20_000 }), tags)
app.all('/tags/:id', express.json(), tags)
app.use('/v1/shops/:shop', express.Router().get('/orders/:id', tags))
app.use(deadlineErrors())
app.use((error, req, res, next) => res.sendStatus(500))

// As after start-up work that had a deadline, which the requests must not inherit.
const server = deadlineAfter(1, () => app.listen(0, '127.0.0.1', () => console.log(server.address().port)))
