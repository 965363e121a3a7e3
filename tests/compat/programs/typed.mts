// Compiled with tsc and run, beside an installed copy of clients/node.
import express from 'express'
import { createRequire } from 'node:module'
import pg from 'pg'
import { deadlineAfter, deadlineAt, deadlineErrors, deadlineHeaders, deadlineMiddleware, instrument, job, tag } from 'pgdeadline'

const pool: pg.Pool = instrument(new pg.Pool())
const client: pg.Client = instrument(new pg.Client())
const app = express()
app.use(deadlineMiddleware({ timeoutMillis: 2000, header: 'x-timeout' }))
app.get('/:id', deadlineMiddleware({ timeoutMillis: 200 }), (req, res) => void res.send(req.params.id))
app.use(deadlineErrors())

// @ts-expect-error: a duration is a number
const wrong = () => deadlineAfter('2s', () => 1)

const double = job(1000, async (n: number) => n * 2, { route: 'double' })
const four: number = await double(2)
// @ts-expect-error: a job keeps its parameters' types
const wrongJob = () => double('2')
new Headers(deadlineHeaders())

const required = createRequire(import.meta.url)('pgdeadline')
const texts: string[] = await deadlineAt(new Date(4e12), async () => [tag('a'), required.tag('a')], { route: 'r' })
console.log(JSON.stringify(texts))
