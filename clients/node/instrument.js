'use strict'

const { hookDrizzle, isDrizzle, watchForDrizzle } = require('./drizzle')
const { hookKnex, isKnex } = require('./knex')
const { hookClient, hookPool, isClient, isPool } = require('./pg')
const { hookPrisma, isPrisma, watchForPrisma } = require('./prisma')

const HOOKS = [
  [isPrisma, hookPrisma],
  [isDrizzle, hookDrizzle],
  [isKnex, hookKnex],
  [isPool, hookPool],
  [isPool, watchForDrizzle],
  [isPool, watchForPrisma],
  [isClient, hookClient],
]

const instrumented = new WeakSet()

function instrument(target) {
  if (instrumented.has(target)) return target
  const hooks = HOOKS.filter(([fits]) => fits(target))
  if (!hooks.length) {
    throw new TypeError(
      'pgdeadline: instrument() takes a pg.Pool or a pg.Client made with new (pg 8.0.3 or later),' +
        ' a knex instance, a Drizzle database or a PrismaClient',
    )
  }
  for (const [, hook] of hooks) hook(target)
  instrumented.add(target)
  return target
}

module.exports = { instrument }
