import type { IncomingMessage, ServerResponse } from 'node:http'

export interface ScopeOptions {
  /** Names the work in policies and metrics. */
  route?: string
  /** For the proxy's log. */
  requestId?: string
  /** Default: that of the active OpenTelemetry span. */
  traceparent?: string
}

export interface MiddlewareOptions {
  /** The most that a request gets. Headers can only tighten it. */
  timeoutMillis: number
  /** One more header that holds the caller's timeout: `200ms`, or `200` if its name ends in `-ms`. */
  header?: string
  /** Whether the time since X-Request-Start counts. Default: true. */
  requestStart?: boolean
  /** Default: X-Request-Id. */
  requestIdHeader?: string
}

type Next = (error?: unknown) => void

/**
 * Calls `work` with a deadline `millis` from now, or the current one if that is earlier.
 * A query that `work` returns unstarted, as ORMs do, keeps the deadline.
 */
export function deadlineAfter<T>(millis: number, work: () => T, options?: ScopeOptions): T

/** Calls `work` with a deadline at a Date or a Unix time in milliseconds. */
export function deadlineAt<T>(when: Date | number, work: () => T, options?: ScopeOptions): T

/** Calls `work` without tags: for clean-up, and for work that outlives its request. */
export function noDeadline<T>(work: () => T): T

/**
 * Wraps `work` so that each call gets `millis` of its own, whatever deadline its caller had.
 * The route is the function's name unless one is given.
 */
export function job<This, Args extends unknown[], T>(
  millis: number,
  work: (this: This, ...args: Args) => T,
  options?: Pick<ScopeOptions, 'route'>,
): (this: This, ...args: Args) => T

/** The headers that carry the time left to the next service, or `{}` if there is no deadline. */
export function deadlineHeaders(): Record<string, string>

/** Returns `sql` with the current tags in front or behind its planner hint, or unchanged if there are none. */
export function tag(sql: string): string

/** A pg.Pool or pg.Client, a knex instance, a Drizzle database, or a PrismaClient. */
export type Instrumentable =
  | { query: Function; connect: Function }
  | { raw: Function; client: unknown }
  | { transaction: Function; execute: Function }
  | { $transaction: Function; $connect: Function }

/**
 * Tags the queries of `target`, and returns it. Throws if it cannot.
 * A query gets its caller's deadline, even after a wait for the pool; a cursor gets that of its `query()` call.
 * A named statement keeps its text: its tags go ahead of it, in the same round trip.
 * An error's `position` counts the tags.
 */
export function instrument<T extends Instrumentable>(target: T): T

/** Express middleware that gives each request a deadline. */
export function deadlineMiddleware(
  options: MiddlewareOptions,
): (req: IncomingMessage, res: ServerResponse, next: Next) => void

/**
 * An Express error handler that answers 57014 with 504, 55P03 and 53000 with 503, and 08007 with 500.
 * It finds the code in an error's `cause` and in the ORMs' errors too, and passes on all other errors.
 */
export function deadlineErrors(): (error: unknown, req: IncomingMessage, res: ServerResponse, next: Next) => void
