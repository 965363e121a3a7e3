'use strict'

// A request's deadline, from the app's timeout and the caller's headers, by the rules of
// pgdeadline.app.headers, and the headers that pass it on. Times are in milliseconds.

const { currentDeadline, currentScope } = require('./context')

const MAX_LENGTH = 200 // of a header's value
const MAX_WAIT = 60_000 // a longer wait in front of the app is taken for a wrong clock
const GRPC = /^(\d{1,8})([HMSmun])$/
const GRPC_MAX = 99_999_999
const GRPC_UNITS = { H: 3.6e6, M: 6e4, S: 1e3, m: 1, u: 1e-3, n: 1e-6 }
const DURATION = /^([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d\d?)?)\s*(us|ms|s|min|m|h|d)$/
const UNITS = { us: 1e-3, ms: 1, s: 1e3, m: 6e4, min: 6e4, h: 3.6e6, d: 8.64e7 }
const NUMBER = /^-?\d+(\.\d+)?$/
const START = /^(?:t\s*=\s*)?(\d+(?:\.\d+)?)(?:\s.*)?$/i
const TRACEPARENT = /^[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$/
const PRINTABLE = /^[!-~](?:[ -~]{0,198}[!-~])?$/ // fetch throws on much else

function headerReader({ timeoutMillis, header, requestStart = true, requestIdHeader = 'X-Request-Id' } = {}) {
  if (!Number.isFinite(timeoutMillis) || timeoutMillis <= 0) {
    throw new TypeError('pgdeadline: timeoutMillis must be a number above 0, such as 2000')
  }
  const own = header == null ? undefined : headerName(header)
  const id = headerName(requestIdHeader)
  return (headers, now) => {
    const timeout = Math.min(timeoutMillis, ...timeouts(headers, own))
    const waited = requestStart ? Math.max(0, ...waits(headers, now)) : 0
    const trace = values(headers, 'traceparent')[0]?.toLowerCase() ?? ''
    return {
      deadline: now + Math.max(timeout - waited, 0),
      requestId: values(headers, id)[0],
      traceparent: TRACEPARENT.test(trace) ? trace : undefined,
    }
  }
}

function headerName(header) {
  const name = String(header).trim().toLowerCase()
  if (/^[a-z0-9-]+$/.test(name)) return name
  throw new TypeError(`pgdeadline: ${JSON.stringify(header)} is not a header name; write one such as X-Request-Timeout`)
}

/** Node joins repeated headers with commas. */
function values(headers, name) {
  const text = headers[name]
  if (typeof text !== 'string' || text.length > MAX_LENGTH) return []
  return text.split(',').map((value) => value.trim()).filter(Boolean)
}

function* timeouts(headers, own) {
  for (const value of values(headers, 'grpc-timeout')) {
    const match = GRPC.exec(value)
    if (match) yield match[1] * GRPC_UNITS[match[2]]
  }
  for (const value of values(headers, 'x-envoy-expected-rq-timeout-ms')) {
    if (NUMBER.test(value) && value > 0) yield Number(value) // to Envoy, 0 is no limit
  }
  for (const value of own ? values(headers, own) : []) {
    const unit = own.endsWith('-ms') && NUMBER.test(value) ? 'ms' : ''
    const match = DURATION.exec(value.toLowerCase() + unit)
    if (match) yield match[1] * UNITS[match[2]]
  }
}

function* waits(headers, now) {
  for (const value of values(headers, 'x-request-start')) {
    const start = START.exec(value)?.[1]
    // At most one unit puts the number within the last minute.
    for (const millis of start ? [1e3, 1, 1e-3, 1e-6] : []) {
      if (now - start * millis <= MAX_WAIT) yield now - start * millis
    }
  }
}

function deadlineHeaders() {
  const deadline = currentDeadline()
  if (deadline === undefined) return {}
  const headers = { 'grpc-timeout': `${Math.min(Math.max(deadline - Date.now(), 0), GRPC_MAX)}m` }
  const requestId = String(currentScope().requestId ?? '')
  if (PRINTABLE.test(requestId)) headers['x-request-id'] = requestId
  return headers
}

module.exports = { deadlineHeaders, headerReader }
