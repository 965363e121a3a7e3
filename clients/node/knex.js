'use strict'

// knex has a pool of its own, of pg's clients.

const { detach } = require('./context')
const { hookClient } = require('./pg')

const isKnex = (target) => typeof target?.client?.acquireConnection === 'function' && typeof target.raw === 'function'

function hookKnex({ client }) {
  if (!['pg', 'pgnative'].includes(client.driverName)) {
    throw new TypeError(`pgdeadline: instrument() needs knex with client: 'pg', not ${client.driverName}`)
  }
  // The pool opens connections for whoever is next, from any request that takes or returns one.
  for (const method of ['acquireConnection', 'releaseConnection']) detach(client, method)
  const acquire = client.acquireConnection
  client.acquireConnection = async function (...args) {
    const connection = await acquire.apply(this, args)
    hookClient(connection)
    return connection
  }
}

module.exports = { hookKnex, isKnex }
