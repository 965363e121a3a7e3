'use strict'

// The current deadline, and its SQL comment. The alphabet is that of pgdeadline.app.tags.

const { AsyncLocalStorage } = require('node:async_hooks')
const { crc32 } = require('node:zlib')

// The proxy reads times from 2001 to 5138. Earlier is simply expired, and later is never.
const EARLIEST = 1e12
const NEVER = 1e14
const MAX_VALUE = 200 // the proxy cuts names there
const UNSAFE = /[^A-Za-z0-9_./{}<>()[\]^|# :-]|(?<=-)-/gu

const storage = new AsyncLocalStorage()

function checked(millis) {
  if (typeof millis !== 'number' || Number.isNaN(millis)) {
    throw new TypeError('pgdeadline: a deadline or timeout must be a number of milliseconds')
  }
  return millis
}

function deadlineAt(when, work, { route, requestId, traceparent } = {}) {
  const millis = checked(when instanceof Date ? when.getTime() : when)
  const outer = storage.getStore()
  const scope = {
    deadline: Math.min(Math.max(Math.floor(millis), EARLIEST), outer?.deadline ?? NEVER),
    route: route || outer?.route,
    requestId: requestId || outer?.requestId,
    traceparent: traceparent || outer?.traceparent,
  }
  return storage.run(scope, work)
}

function deadlineAfter(millis, work, options) {
  return deadlineAt(Date.now() + checked(millis), work, options)
}

function noDeadline(work) {
  return storage.run(undefined, work)
}

/** Binds a callback to the current scope, even to none. Anything else comes back as it is. */
function keepScope(callback) {
  if (typeof callback !== 'function') return callback
  const scope = storage.getStore()
  return function (...args) {
    return storage.run(scope, () => callback.apply(this, args))
  }
}

/** `value` with nothing that a driver or Postgres reads. Different values stay different. */
function safe(value) {
  const escape = (found) => Buffer.from(found).toString('hex').toUpperCase().replace(/../g, '~$&')
  const text = value.slice(0, MAX_VALUE + 1).replace(UNSAFE, escape).replaceAll(':', '=')
  if (text.length <= MAX_VALUE) return text
  const checksum = crc32(value).toString(16).toUpperCase().padStart(8, '0')
  return `${text.slice(0, MAX_VALUE - 10)}~~${checksum}`
}

function comment() {
  const scope = storage.getStore()
  if (!scope) return ''
  const pairs = Object.entries({
    deadline: scope.deadline < NEVER && scope.deadline,
    // Express knows its pattern only after routing.
    route: typeof scope.route === 'function' ? scope.route() : scope.route,
    request_id: scope.requestId,
    traceparent: scope.traceparent,
  })
    .filter(([, value]) => value)
    .map(([key, value]) => `${key}='${safe(String(value))}'`)
  return pairs.length ? `/*${pairs}*/ ` : ''
}

function tag(sql) {
  if (typeof sql !== 'string') throw new TypeError('pgdeadline: tag() takes SQL as a string')
  return comment() + sql
}

module.exports = { comment, deadlineAfter, deadlineAt, keepScope, noDeadline, tag }
