'use strict'

// A query of knex, Drizzle or Prisma starts only when it is awaited, which is after the function
// that returned it has left its scope. So the scope has to go with it.

const TAKE_CALLBACKS = new Set(['then', 'catch', 'finally', 'asCallback'])

const isQuery = (value) => typeof value?.then === 'function' && value.then !== Promise.prototype.then
const isLazy = (value) => typeof value === 'object' && (isQuery(value) || value?.[Symbol.toStringTag] === 'AsyncGenerator')

/** Makes a callback start the query that it returns, which a promise would do in its own context. */
function starting(callback) {
  if (typeof callback !== 'function') return callback
  return (...args) => {
    const next = callback(...args)
    return isQuery(next) ? new Promise((resolve, reject) => next.then(resolve, reject)) : next
  }
}

/**
 * `result`, with the methods of what is lazy called through `run`. It is not started here, since
 * the caller may still add to it or put it in a transaction, nor changed, since it may be shared.
 */
function bindLazy(result, run, keepContext) {
  if (Array.isArray(result) && result.some(isLazy)) return result.map((item) => bindLazy(item, run, keepContext))
  if (!isLazy(result)) return result
  return new Proxy(result, {
    get(target, key) {
      const member = target[key]
      if (typeof member !== 'function' || key === 'constructor') return member
      return (...args) => {
        // As with a promise, what follows the query belongs to whoever waits for it.
        const kept = TAKE_CALLBACKS.has(key) ? args.map(starting).map(keepContext) : args
        const next = run(() => member.apply(target, kept))
        return bindLazy(next, run, keepContext)
      }
    },
  })
}

module.exports = { bindLazy }
