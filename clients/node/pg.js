'use strict'

// Tags the queries of a node-postgres Pool or Client.

const { comment, keepScope, noDeadline } = require('./context')

const hooked = new WeakSet()
const comments = new WeakMap() // cursor or stream -> the comment for its next submit

function instrument(target) {
  if (typeof target?.query !== 'function' || typeof target.connect !== 'function') {
    throw new TypeError('pgdeadline: instrument() takes a pg.Pool or a pg.Client, made with new')
  }
  if (hooked.has(target)) return target
  hooked.add(target)
  // A socket keeps the scope that opened it, and would lend it to later requests' events.
  detach(target, 'connect')
  if ('waitingCount' in target) hookPool(target)
  else hookClient(target)
  return target
}

/** The method runs outside every scope, and its callbacks in the caller's. */
function detach(target, name) {
  const method = target[name]
  target[name] = function (...args) {
    const kept = args.map(keepScope)
    return noDeadline(() => method.apply(this, kept))
  }
}

// The pool serves its queue, opens connections and emits events from whichever request
// happens to release a client.
function hookPool(pool) {
  detach(pool, 'newClient')
  detach(pool, 'emit')
  pool.prependListener('acquire', instrument)
  const query = pool.query
  pool.query = function (...args) {
    return query.apply(this, args.map(keepScope))
  }
}

function hookClient(client) {
  const query = client.query
  client.query = function (config, ...rest) {
    return query.call(this, tagged(config), ...rest.map(keepScope))
  }
}

function tagged(config) {
  if (typeof config === 'string') return comment() + config
  if (config === null || typeof config !== 'object') return config
  if (typeof config.submit === 'function') return tagOnSubmit(config)
  // Not a spread: SQL template libraries keep `text` and `values` in getters.
  const own = (value) => ({ value, writable: true, enumerable: true, configurable: true })
  const fields = Object.getOwnPropertyDescriptors(config)
  if (isTaggable(config)) fields.text = own(comment() + config.text)
  fields.values = own(config.values)
  fields.callback = own(keepScope(config.callback))
  return Object.create(Object.getPrototypeOf(config), fields)
}

// A named statement is parsed once a connection, so a deadline in it would outlive its request.
function isTaggable(query) {
  return typeof query.text === 'string' && !query.name
}

/** The caller reads from this very object, so it holds the tags only while it is being sent. */
function tagOnSubmit(query) {
  const holder = query.cursor ?? query // pg-query-stream wraps a cursor
  if (query.callback) query.callback = keepScope(query.callback)
  if (!isTaggable(holder)) return query
  if (!comments.has(query)) {
    const submit = query.submit
    query.submit = function (connection) {
      const text = holder.text
      holder.text = comments.get(query) + text
      try {
        return submit.call(this, connection)
      } finally {
        holder.text = text
      }
    }
  }
  comments.set(query, comment())
  return query
}

module.exports = { instrument }
