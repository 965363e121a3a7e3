'use strict'

// Drizzle, on its node-postgres driver.

const { noDeadline } = require('./context')
const { hookClient, hookPool, isClient, isPool } = require('./pg')
const { warnOnce } = require('./warn')

const lenders = new WeakSet() // pools whose clients we release for Drizzle
const watched = new WeakSet() // clients

const isDrizzle = (target) => typeof target?.session?.transaction === 'function' && 'dialect' in target

function hookDrizzle(db) {
  if (db.$primary && !db.$replicas) {
    throw new TypeError('pgdeadline: call instrument() on each database before withReplicas()')
  }
  for (const { session } of db.$primary ? [db.$primary, ...db.$replicas] : [db]) {
    if (isClient(session.client)) hookClient(session.client)
    else if (isPool(session.client)) hookSession(session)
    else throw new TypeError("pgdeadline: instrument() needs Drizzle from 'drizzle-orm/node-postgres'")
  }
}

// Drizzle never releases a client whose BEGIN fails, as it does once the deadline has passed. A few
// late requests would empty the pool for good. So we take and release the client, and give Drizzle
// a session on that client instead of the pool.
function hookSession(session) {
  const pool = session.client
  hookPool(pool)
  lenders.add(pool)
  const { transaction } = Object.getPrototypeOf(session)
  session.transaction = async function (...args) {
    if (this.client !== pool) return transaction.apply(this, args)
    const client = await pool.connect()
    try {
      return await transaction.apply(Object.create(this, { client: { value: client } }), args)
    } finally {
      client.release()
    }
  }
}

/** If only the pool is instrumented, Drizzle's BEGIN goes without tags, so that it cannot expire and leak the client. */
function watchForDrizzle(pool) {
  const isDrizzlesBegin = (config) => config?.types && /^begin(?: |$)/.test(config.text)
  pool.on('acquire', (client) => {
    if (watched.has(client)) return
    watched.add(client)
    const query = client.query
    client.query = function (...args) {
      if (lenders.has(pool) || !isDrizzlesBegin(args[0])) return query.apply(this, args)
      warnOnce("call instrument() on Drizzle's database, not only on its pool, or a refused BEGIN costs the pool a client.")
      return noDeadline(() => query.apply(this, args))
    }
  })
}

module.exports = { hookDrizzle, isDrizzle, watchForDrizzle }
