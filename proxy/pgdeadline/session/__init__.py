"""One connection and its budgets: bytes, closes and timers in; writes and cancels out.

Every change must keep these rules:

1. Every message to the server goes through `ReplyQueue`, and a reply that it does not expect ends
   the session.
2. The client's text is never edited, except to blank comments on a bare transaction command.
3. Around a statement with a budget, the server has one batch (the messages up to a Sync) at a time.
   Only the mending of PgBouncer's backend may follow it unanswered.
4. Nothing of the client's is sent while a cancel is on its way.
5. The proxy's limits last for one transaction, and are set only where they are tighter.
6. A success is withheld while the proxy's COMMIT or a late timer could still undo it.
7. A request is sent again only if it provably did nothing.
8. A wait for the answer to a Flush has a timer, because some poolers ignore Flush.
9. Each call into a session does a bounded amount of work, so that other clients get their turn.
10. A message of over 1 MB is held only once, and is not read until there is room for it.
"""
