'use strict'

// Writes the current scope as a SQL comment. The alphabet is that of pgdeadline.app.tags.

const { crc32 } = require('node:zlib')

const { currentDeadline, currentScope } = require('./context')

const MAX_VALUE = 200 // the proxy cuts names there
const UNSAFE = /[^A-Za-z0-9_./{}<>()[\]^|# :-]|(?<=-)-/gu

// Before its version for Postgres 17, pg_hint_plan reads a hint only behind these characters.
const HINT_START = /^[\w\s,()[\]]*\/\*\+/
// Pgpool reads these only at the very start.
const PGPOOL = /^\/\*(?:NO LOAD BALANCE|(?:NO |FORCE )QUERY CACHE|(?:NO )?INSERT LOCK)\*\//i
const VERB = /^\s*[a-z]+(?=[\s;]|$)/i

// Where every copy of OpenTelemetry's API 1.x finds the others, so there is nothing to load.
const OTEL_API = Symbol.for('opentelemetry.js.api.1')
const OTEL_SPAN = Symbol.for('OpenTelemetry Context Key SPAN')

/** `value` with nothing that a driver or Postgres reads. Different values stay different. */
function safe(value) {
  const escape = (found) => Buffer.from(found).toString('hex').toUpperCase().replace(/../g, '~$&')
  const text = value.slice(0, MAX_VALUE + 1).replace(UNSAFE, escape).replaceAll(':', '=')
  if (text.length <= MAX_VALUE) return text
  const checksum = crc32(value).toString(16).toUpperCase().padStart(8, '0')
  return `${text.slice(0, MAX_VALUE - 10)}~~${checksum}`
}

function activeTrace() {
  const span = globalThis[OTEL_API]?.context?.active().getValue(OTEL_SPAN)?.spanContext()
  // A tracer that is switched off gives ids of zeros.
  if (!span || !/[^0]/.test(span.traceId)) return undefined
  return `00-${span.traceId}-${span.spanId}-0${span.traceFlags & 1}`
}

/** The current tags as a comment and a space, or nothing. */
function comment() {
  const scope = currentScope()
  if (!scope) return ''
  const pairs = Object.entries({
    deadline: currentDeadline(),
    // Express knows its pattern only after routing.
    route: typeof scope.route === 'function' ? scope.route() : scope.route,
    request_id: scope.requestId,
    // The service's own span continues the caller's trace, or has replaced it on purpose.
    traceparent: scope.traceparent || activeTrace() || scope.callerTrace,
  })
    .filter(([, value]) => value)
    .map(([key, value]) => `${key}='${safe(String(value))}'`)
  return pairs.length ? `/*${pairs}*/ ` : ''
}

/** The end of a comment that works only as the first one, or 0. */
function afterHint(sql) {
  const start = HINT_START.exec(sql)?.[0].length
  if (!start) return PGPOOL.exec(sql)?.[0].length ?? 0
  const end = sql.indexOf('*/', start)
  // With a comment nested in it, it is no hint, and does not end here.
  return end < 0 || sql.slice(start, end + 1).includes('/*') ? 0 : end + 2
}

/** `keepVerb` leaves the statement's first word first. */
function withTags(sql, tags, keepVerb = false) {
  if (!tags) return sql
  const at = afterHint(sql)
  const verb = keepVerb && !at && VERB.exec(sql)?.[0]
  if (verb) return `${verb} ${tags}${sql.slice(verb.length)}`
  return sql.slice(0, at) + tags + sql.slice(at)
}

function tag(sql) {
  if (typeof sql !== 'string') throw new TypeError('pgdeadline: tag() takes SQL as a string')
  return withTags(sql, comment())
}

module.exports = { comment, tag, withTags }
