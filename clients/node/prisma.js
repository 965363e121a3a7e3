'use strict'

// Prisma Client, on @prisma/adapter-pg. It has no public hook that comes before its batching.

const { currentDeadline, currentScope, keepContext } = require('./context')
const { hookPool, isPool } = require('./pg')
const { warnOnce } = require('./warn')

const hooked = new WeakSet() // clients' loaders, and their pools
const scopeIds = new WeakMap()
let lastScopeId = 0

const isPrisma = (target) => typeof target?.$transaction === 'function' && typeof target.$connect === 'function'

function hookPrisma(prisma) {
  const adapter = prisma._engineConfig?.adapter
  if (adapter?.adapterName !== '@prisma/adapter-pg') {
    throw new TypeError('pgdeadline: instrument() needs a PrismaClient with the adapter of @prisma/adapter-pg')
  }
  const loader = prisma._requestHandler?.dataloader
  const steps = [loader?.request, loader?.options?.batchBy, loader?.options?.singleLoader, loader?.options?.batchLoader]
  if (typeof adapter.connect !== 'function' || steps.some((step) => typeof step !== 'function')) {
    throw new TypeError(`pgdeadline: instrument() cannot work with Prisma ${prisma._clientVersion}; it is tested with 7`)
  }
  if (hooked.has(loader)) return
  hooked.add(loader)
  hookLoader(loader, hookAdapter(prisma, adapter))
}

/** Hooks each pool that the adapter uses. Returns a check that there is one, to await before a query. */
function hookAdapter(prisma, adapter) {
  let hasPool = false
  const adopt = (pool) => {
    hookPool(pool)
    hooked.add(pool)
    hasPool = true
  }
  if (isPool(adapter.externalPool)) adopt(adapter.externalPool)
  const connect = adapter.connect
  adapter.connect = async function (...args) {
    const connected = await connect.apply(this, args)
    adopt(connected.underlyingDriver())
    return connected
  }
  return async () => {
    if (!hasPool) await prisma.$connect()
    if (!hasPool) throw new Error('pgdeadline: call instrument(prisma) before its first query or $connect()')
  }
}

// The loader collects the findUnique calls and the transactions' queries of one tick, and sends them
// all from the context of the first, joining those that look alike.
function hookLoader(loader, checkPool) {
  const callers = new WeakMap() // Prisma's request -> who made it
  const { request } = loader
  const { batchBy, singleLoader, batchLoader } = loader.options
  loader.request = function (params) {
    callers.set(params, { deadline: currentDeadline() ?? Infinity, run: keepContext((load) => checkPool().then(load)) })
    return request.call(this, params)
  }
  loader.options.batchBy = (params) => {
    const key = batchBy(params)
    return key && !params.transaction ? `${scopeId()} ${key}` : key
  }
  loader.options.singleLoader = (params) => callers.get(params).run(() => singleLoader(params))
  loader.options.batchLoader = (batch) => {
    // Only a transaction mixes scopes, and its earliest deadline holds.
    const earliest = batch.map((params) => callers.get(params)).reduce((a, b) => (b.deadline < a.deadline ? b : a))
    return earliest.run(() => batchLoader(batch))
  }
}

function scopeId() {
  const scope = currentScope()
  if (!scope) return 0
  if (!scopeIds.has(scope)) scopeIds.set(scope, ++lastScopeId)
  return scopeIds.get(scope)
}

/** Warns if Prisma uses a pool that was instrumented without it. Its adapter is known by the listener that it adds. */
function watchForPrisma(pool) {
  pool.on('newListener', (event, listener) => {
    if (event !== 'error' || listener.name !== 'onIdleClientError' || hooked.has(pool)) return
    warnOnce("call instrument() on the PrismaClient, not only on its pool, or a query can get another request's deadline.")
  })
}

module.exports = { hookPrisma, isPrisma, watchForPrisma }
