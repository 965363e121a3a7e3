'use strict'

// The current scope: a deadline, and the names that go with it. Times are in milliseconds.

const { AsyncLocalStorage, AsyncResource } = require('node:async_hooks')

const { bindLazy } = require('./lazy')

// The proxy reads times from 2001 to 5138. Earlier is simply expired, and later is never.
const EARLIEST = 1e12
const NEVER = 1e14

// A bundler or a second install makes copies of this file, and all must see one deadline.
const storage = (globalThis[Symbol.for('pgdeadline.scope')] ??= new AsyncLocalStorage())

/** Undefined outside every scope, and null within noDeadline(). */
function currentScope() {
  return storage.getStore()
}

/** Undefined if there is none. */
function currentDeadline() {
  const deadline = currentScope()?.deadline
  return deadline < NEVER ? deadline : undefined
}

function checked(millis) {
  if (typeof millis !== 'number' || Number.isNaN(millis)) {
    throw new TypeError('pgdeadline: a deadline or timeout must be a number of milliseconds')
  }
  return millis
}

function callable(work) {
  if (typeof work !== 'function') {
    throw new TypeError('pgdeadline: the work must be a function, such as () => pool.query(sql)')
  }
  return work
}

function enter(scope, work) {
  const run = (step) => storage.run(scope, step)
  return bindLazy(run(callable(work)), run, keepContext)
}

function narrowed(outer, when, { route, requestId, traceparent } = {}) {
  const millis = checked(when instanceof Date ? when.getTime() : when)
  return {
    ...outer,
    deadline: Math.min(Math.max(Math.floor(millis), EARLIEST), outer?.deadline ?? NEVER),
    route: route || outer?.route,
    requestId: requestId || outer?.requestId,
    traceparent: traceparent || outer?.traceparent,
  }
}

function deadlineAt(when, work, options) {
  return enter(narrowed(currentScope(), when, options), work)
}

function deadlineAfter(millis, work, options) {
  return deadlineAt(Date.now() + checked(millis), work, options)
}

function noDeadline(work) {
  return enter(null, work)
}

/** Takes nothing from the caller, which in a timer or a queue is some request of long ago. */
function job(millis, work, { route = callable(work).name } = {}) {
  checked(millis)
  callable(work)
  function run(...args) {
    return enter(narrowed(null, Date.now() + millis, { route }), () => work.apply(this, args))
  }
  // Queues count a handler's parameters to learn whether it takes a callback.
  return Object.defineProperties(run, { length: { value: work.length }, name: { value: work.name } })
}

/** Binds a callback to the current async context, which holds the scope and the trace. Other values pass through. */
function keepContext(callback) {
  if (typeof callback !== 'function') return callback
  const resource = new AsyncResource('pgdeadline')
  return function (...args) {
    return resource.runInAsyncScope(callback, this, ...args)
  }
}

/** Makes a method run without tags, and its callbacks in the caller's context. */
function detach(target, name) {
  const method = target[name]
  target[name] = function (...args) {
    const kept = args.map(keepContext)
    return storage.run(null, () => method.apply(this, kept))
  }
}

module.exports = {
  currentDeadline,
  currentScope,
  deadlineAfter,
  deadlineAt,
  detach,
  enter,
  job,
  keepContext,
  narrowed,
  noDeadline,
}
