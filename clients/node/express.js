'use strict'

// Express middleware, and the HTTP answer to a database error.

const { subscribe } = require('node:diagnostics_channel')
const { unescape } = require('node:querystring')

const { currentScope, enter, narrowed } = require('./context')
const { headerReader } = require('./headers')

const MAX_DEPTH = 16 // of wrappers; a chain of causes can be a circle
const BUSY = { status: 503, body: 'The database is busy.\n', retryAfter: 1 }
const ANSWERS = new Map([
  ['57014', { status: 504, body: 'The request ran out of time.\n' }],
  ['55P03', BUSY],
  ['53000', BUSY],
  // Not 502, 503 or 504, which gateways are often told to retry.
  ['08007', { status: 500, body: 'The request may or may not have taken effect.\n' }],
])

const BODY_EVENTS = new Set(['data', 'end', 'readable'])

const scopes = new WeakMap() // request -> the scope that the middleware last gave it
const inherited = new WeakMap() // request -> the scope in which its server happened to be started

subscribe('http.server.request.start', ({ request }) => {
  if (currentScope()) inherited.set(request, currentScope())
})

function deadlineMiddleware(options) {
  const read = headerReader(options)
  return (req, res, next) => {
    const earlier = scopes.get(req)
    if (!earlier) keepScopeForBody(req)
    const { deadline, requestId, traceparent: callerTrace } = read(req.headers, Date.now())
    const route = earlier?.route ?? watchRoute(req)
    const scope = { ...narrowed(outerScope(req, earlier), deadline, { route, requestId }), callerTrace, request: req }
    scopes.set(req, scope)
    enter(scope, next)
  }
}

/** A middleware that calls `next` from a shared connection's callback loses the scope, or brings another's. */
function outerScope(req, earlier) {
  const current = currentScope()
  if (current === null || current?.request === req) return current
  return earlier ?? (current?.request || current === inherited.get(req) ? undefined : current)
}

/** A body arrives in the socket's context, and older parsers call `next` from there. */
function keepScopeForBody(req) {
  const emit = req.emit
  req.emit = function (event, ...args) {
    const deliver = () => emit.call(this, event, ...args)
    return BODY_EVENTS.has(event) && currentScope() === inherited.get(req) ? enter(scopes.get(req), deliver) : deliver()
  }
}

/** Express keeps no pattern for a mount, so it is rebuilt as each router sets `baseUrl`. */
function watchRoute(req) {
  let baseUrl = req.baseUrl ?? ''
  const patterns = new Map([[baseUrl, withNames(baseUrl, req.params)]])
  Object.defineProperty(req, 'baseUrl', {
    configurable: true,
    enumerable: true,
    get: () => baseUrl,
    set(url = '') {
      if (!patterns.has(url)) {
        const added = url.startsWith(baseUrl) ? url.slice(baseUrl.length) : null
        patterns.set(url, added === null ? '' : patterns.get(baseUrl) + withNames(added, req.params))
      }
      baseUrl = url
    },
  })
  return () => req.route && patterns.get(baseUrl) + req.route.path
}

/** `/Shops/7` with `{ shop: '7' }` gives `/shops/:shop`. Mounts match in any case. */
function withNames(path, params) {
  let rest = `${unescape(path).toLowerCase()}/`
  let pattern = ''
  for (const [name, param] of Object.entries(params ?? {}).reverse()) {
    const value = [param].flat().join('/').toLowerCase()
    const segment = rest.lastIndexOf(`/${value}/`)
    const at = segment < 0 ? rest.lastIndexOf(value) : segment + 1
    if (!value || at < 0) continue
    pattern = `:${name}${rest.slice(at + value.length)}${pattern}`
    rest = rest.slice(0, at)
  }
  return (rest + pattern).slice(0, -1)
}

function answerFor(error) {
  for (let depth = 0; error && depth < MAX_DEPTH; depth++) {
    // Only an error from Postgres has a severity.
    if (error.severity) return ANSWERS.get(error.code)
    error = error.meta?.driverAdapterError ?? error.cause // the first is Prisma's
  }
}

function deadlineErrors() {
  return (error, req, res, next) => {
    const answer = answerFor(error)
    if (!answer || res.headersSent) return next(error)
    // Headers set for the answer that was planned.
    for (const name of ['Content-Disposition', 'Content-Encoding', 'ETag', 'Retry-After']) res.removeHeader(name)
    if (answer.retryAfter) res.setHeader('Retry-After', answer.retryAfter)
    res.writeHead(answer.status, {
      'Content-Type': 'text/plain; charset=utf-8',
      'Content-Length': answer.body.length,
      'Cache-Control': 'no-store',
    })
    res.end(answer.body)
  }
}

module.exports = { deadlineErrors, deadlineMiddleware }
