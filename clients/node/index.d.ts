import type { IncomingMessage, ServerResponse } from 'node:http'

export interface ScopeOptions {
  /** Names the work in policies and metrics. */
  route?: string
  /** For the proxy's log. */
  requestId?: string
  traceparent?: string
}

export interface MiddlewareOptions {
  /** The most that a request gets. Headers can only tighten it. */
  timeoutMillis: number
  /** One more header that holds the caller's timeout. */
  header?: string
  /** Whether the time since X-Request-Start counts. Default: true. */
  requestStart?: boolean
  /** Default: X-Request-Id. */
  requestIdHeader?: string
}

type Next = (error?: unknown) => void

/** Calls `work` with a deadline `millis` from now, or the current one if that is earlier. */
export function deadlineAfter<T>(millis: number, work: () => T, options?: ScopeOptions): T

/** Calls `work` with a deadline at a Date or a Unix time in milliseconds. */
export function deadlineAt<T>(when: Date | number, work: () => T, options?: ScopeOptions): T

/** Calls `work` without tags: for clean-up, and for work that outlives its request. */
export function noDeadline<T>(work: () => T): T

/** Returns `sql` with the current tags in front, or unchanged if there are none. */
export function tag(sql: string): string

/** Tags the queries of a pg.Pool or pg.Client. Named statements keep their text. */
export function instrument<T extends { query: Function; connect: Function }>(poolOrClient: T): T

/** Express middleware that gives each request a deadline. */
export function deadlineMiddleware(
  options: MiddlewareOptions,
): (req: IncomingMessage, res: ServerResponse, next: Next) => void

/** An Express error handler that answers the proxy's errors, and passes on the rest. */
export function deadlineErrors(): (error: unknown, req: IncomingMessage, res: ServerResponse, next: Next) => void
