// An Express app on clients/node. Prints its port.
const express = require('express')
const { Pool } = require('pg')
const { deadlineErrors, deadlineMiddleware, instrument, tag } = require('../../../clients/node')

const pool = instrument(new Pool({ connectionString: process.env.DATABASE_URL }))
const app = express()
const tags = (req, res) => res.json(tag(''))
const run = (sql) => async (req, res) => res.json((await pool.query(sql)).rows)

app.use(deadlineMiddleware({ timeoutMillis: 20_000, header: 'X-Timeout' }))
app.get('/fast', run('SELECT 1 AS one'))
app.get('/slow', deadlineMiddleware({ timeoutMillis: 400 }), run('SELECT pg_sleep(30) AS express'))
app.get('/lost', run('SELECT pg_terminate_backend(pg_backend_pid())'))
app.get('/raise/:code', async (req) => {
  const error = await pool.query(`DO $$BEGIN RAISE SQLSTATE '${req.params.code.slice(0, 5)}'; END$$`).catch((e) => e)
  throw req.query.wrapped ? new Error('an ORM failed', { cause: error }) : error
})
app.all('/tags/:id', express.json(), tags)
app.use('/v1/shops/:shop', express.Router().get('/orders/:id', tags))
app.use(deadlineErrors())
app.use((error, req, res, next) => res.sendStatus(500))

const server = app.listen(0, '127.0.0.1', () => console.log(server.address().port))
