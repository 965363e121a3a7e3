"""What the fields and columns of `show` and `top` mean, for their --help."""

from typing import Final

SHOW: Final = """\
To see what the fields mean, name the subject: pgdeadline show queries --help

In a pipe, each row takes one line; set COLUMNS to get the terminal's layout.
A sender is written as user@database (application) at client. SQL is shown
without its values, in at most 2,000 bytes, and loses its column list first.
Warnings go to standard error. The exit status is 1 if no proxy answered, or if
no monitor could tell who blocks whom."""

_QUERIES: Final = """\
fields of --json, with times in seconds:
  query, tenant, text  the fingerprint, its tenant, and its SQL without values
  share                its part of recent database time, from 0 to 1. Running
                       copies count, and time counts half after each minute
  running              copies that run now
  calls, outcomes      copies that ended or were refused: in all, by outcome
  seconds              their total run time
  p50, p99             rounded up by at most a third, and at most 800 s; null
                       until a copy has ended
  stops                copies that were stopped or refused
  would_stop           copies that observe mode let run
  senders              the eight busiest, each with user, database, application,
                       client and recent calls
  routes               the eight busiest
  refused_for          the time left of a cancel --for, or null
  restraint            the kind of restraint that --protect has on it, or null
  restraint_enforced   false if there is none, or it is only observed

Each process keeps 2,000 queries, besides those that run or that a policy names.
When it has more, it keeps the 750 costliest of late and of all time."""

_SESSIONS: Final = """\
fields of --json, with times in seconds:
  session              the id for cancel --session
  backend_pid          its process id, or null behind a pooler (column PID)
  state                active, queued, idle_in_transaction or idle
  elapsed              how long it has been in that state (column FOR)
  transaction_age      null outside a transaction (column XACT)
  client, user, database, application, tenant, route
                       who it is
  query, text          what it runs or waits to run, or else the last statement
                       of its open transaction
  waits_for            such as "a slot" or, with a monitor, "a lock"
  blocked_by           the process at the root of its wait for a lock
  left                 what is left of its budget, or null
  enforced             false if the budget is only observed
  replica, server      the proxy that it uses, and the server that it reached"""

_BLOCKERS: Final = """\
fields of --json, with times in seconds:
  pid, server          Postgres's process id, or 0 for a prepared transaction
  depth, parent        its place in the tree: 0 and null for a root. A root that
                       itself waits is in a deadlock
  blocked_by           the processes that it waits for. It is listed under one
  blocks               how many wait for it, also through others
  lock, waited         the lock that it waits for, and for how long
  state                empty ("hidden") if the monitor's role may not see it
  transaction_age      the age of its transaction (column XACT)
  query, text          what it runs, or ran last
  user, database, application, client
                       who it is
  session, tenant, route
                       empty unless it is a session of a replica that answered
                       and has a monitor. Always empty behind a pooler

The monitor sees the 500 longest waits. If Postgres does not answer it within
0.7 s, you get its last answer and a warning."""

_PROTECTION: Final = """\
fields of --json, with times in seconds:
  kind                 query: a few copies run, and the rest are refused
                       row: stuck copies are stopped early
                       ddl: it waits only briefly for a lock
                       overload: statements queue for the server
  enforced             false if it is only observed. Its counts then say what it
                       would have done, and are shown in brackets
  query, text, tenant, user, database
                       what is held back, and whose it is. Empty for an overload
  evidence             why it began
  age                  how long it has lasted, or did last (column FOR)
  ended_ago, ended_because
                       when and why it ended, or null while it lasts
  limit                how many may run at once, or null. Each process may run
                       one more copy of a query, to see if it has recovered
  timeout              when a stuck copy or DDL's wait is stopped, or null
  refused, stopped, delayed
                       statements that it refused, stopped early or made to
                       wait. For DDL, delayed counts the retries

Restraints of several workers or replicas on one query and login make one row,
with their limits and counts added up. The totals count each of them. A process
lists up to 200 restraints, and forgets them when it restarts."""

FIELDS: Final = {
    "queries": _QUERIES,
    "sessions": _SESSIONS,
    "blockers": _BLOCKERS,
    "protection": _PROTECTION,
}

TOP: Final = """\
keys:
  1 to 4, Tab, arrows  choose a view
  q, Ctrl-C            quit, and leave the screen in the terminal

columns (a wider terminal shows more):
  QUERY, SESSION       the ids for cancel --query and cancel --session
  SHARE                the query's part of recent database time
  RUNNING, OLDEST      copies that run now, and the age of the oldest, if it is
                       among the 100 oldest statements
  CALLS/S, STMT/S      statements that ended
  ERR/S                those that ended with an error
  STOP/S               those that were stopped or refused, or whose client left
  WOULD/S              those that observe mode would have stopped
  P50, P99             their run times, rounded up
  SENT BY              application, user and host, the busiest first
  PID                  Postgres's process id, or - behind a pooler
  TIME                 how long it has been in its state. Among blockers: how
                       long it has waited, or the age of a root's transaction
  TX AGE               the age of its transaction
  LEFT                 what is left of its budget
  BLOCKS               how many wait for it, also through others
  ACTIVE, IDLE, IDLE IN TX, QUEUED
                       the tenant's connections, by state
  SLOTS, WAITING, WAIT P50, WAIT P99, SHED/S
                       under a concurrency limit: slots in use and in all, the
                       queue's length, the time in it, and statements refused

It asks each second, and rates and percentiles cover the last five. Rows in
trouble come first. What is in brackets is only observed. A query that --protect
holds back is marked "confined", "stuck row" or "gives way". Lock waits need the
proxy's --monitor. In a pipe, top prints the tenants view once and exits."""
