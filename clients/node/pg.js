'use strict'

// Tags the queries of a node-postgres Pool or Client.

const { currentScope, detach, keepContext, noDeadline } = require('./context')
const { submitBehindTags } = require('./named')
const { comment, withTags } = require('./tags')
const { warnOnce } = require('./warn')

const hooked = new WeakSet()
const nextSubmit = new WeakMap() // cursor, stream or pg.Query -> its client and tags

const isPool = (target) => typeof target?.newClient === 'function' && 'waitingCount' in target
const isClient = (target) => typeof target?.query === 'function' && 'connectionParameters' in target

// The pool serves its queue, opens connections and emits events from whichever request
// happens to release a client.
function hookPool(pool) {
  if (hooked.has(pool)) return
  hooked.add(pool)
  for (const method of ['connect', 'newClient']) detach(pool, method)
  const emit = pool.emit
  pool.emit = function (...args) {
    return noDeadline(() => emit.apply(this, args))
  }
  pool.prependListener('acquire', hookClient)
  const query = pool.query
  pool.query = function (...args) {
    return query.apply(this, args.map(keepContext))
  }
}

function hookClient(client) {
  if (hooked.has(client)) return
  hooked.add(client)
  // A socket keeps the scope that opened it, and would lend it to later requests' events.
  detach(client, 'connect')
  const query = client.query
  // OpenTelemetry's wrapper names a span by the first word, so tags there would make each name unique.
  const tag = (sql) => withTags(sql, comment(), query.__wrapped)
  client.query = function (config, ...args) {
    const rest = args.map(keepContext)
    if (typeof config === 'string') return query.call(this, tag(config), ...rest)
    if (config === null || typeof config !== 'object') return query.call(this, config, ...rest)
    if (typeof config.submit === 'function') {
      if (config.callback) config.callback = keepContext(config.callback)
      return query.call(this, tagOnSubmit(this, config), ...rest)
    }
    if (config.name && currentScope()) {
      if (this.connection) return queryNamed(this, query, copy(config, tag), rest)
      warnOnce('with pg-native, a named statement carries no deadline. Drop its name.')
    }
    return query.call(this, copy(config, tag), ...rest)
  }
}

/** Not a spread: SQL template libraries keep `text` and `values` in getters. */
function copy(config, tag) {
  const own = (value) => ({ value, writable: true, enumerable: true, configurable: true })
  const fields = Object.getOwnPropertyDescriptors(config)
  if (typeof config.text === 'string' && !config.name) fields.text = own(tag(config.text))
  fields.values = own(config.values)
  fields.callback = own(keepContext(config.callback))
  return Object.create(Object.getPrototypeOf(config), fields)
}

/** Makes the pg.Query that `client.query` would, so that its `submit` can send the tags first. */
function queryNamed(client, send, config, rest) {
  const query = tagOnSubmit(client, new client.constructor.Query(config, ...rest))
  query.query_timeout = config.query_timeout
  if (query.callback) return void send.call(client, query)
  return new Promise((resolve, reject) => {
    query.callback = (error, result) => (error ? reject(error) : resolve(result))
    send.call(client, query)
  }).catch((error) => {
    Error.captureStackTrace(error) // leads to the caller, not to the socket
    throw error
  })
}

/** The caller reads from this very object, so it holds the tags only while it is being sent. */
function tagOnSubmit(client, query) {
  if (!nextSubmit.has(query)) {
    const submit = query.submit.bind(query)
    query.submit = (connection) => submitTagged(query, submit, connection)
  }
  nextSubmit.set(query, { client, tags: comment() })
  return query
}

function submitTagged(query, submit, connection) {
  const { client, tags } = nextSubmit.get(query)
  const holder = query.cursor ?? query // pg-query-stream wraps a cursor
  const { name, text } = holder
  if (tags && name && connection === client.connection) return submitBehindTags(client, query, tags, submit)
  if (name || typeof text !== 'string') return submit(connection)
  holder.text = withTags(text, tags)
  try {
    return submit(connection)
  } finally {
    holder.text = text
  }
}

module.exports = { hookClient, hookPool, isClient, isPool }
