'use strict'

// A named statement is parsed once a connection, so a deadline in its text would outlive its
// request. Its tags go in a statement that is only a comment, ahead of it and before the same Sync.
// That makes the two one transaction, for the rest of which a deadline holds.

// In a failed transaction Postgres refuses all but these, even a comment.
const ENDS_TRANSACTION =
  /^(?:\s|--[^\n]*\n|\/\*(?:[^*]|\*(?!\/))*\*\/)*(?:abort|commit|end|rollback|prepare\s+transaction)\b/i

/** Calls `submit`, which writes the pg.Query `query` to the connection that it is given. */
function submitBehindTags(client, query, tags, submit) {
  const { connection } = client
  if (ENDS_TRANSACTION.test(query.text ?? connection.parsedStatements[query.name] ?? '')) return submit(connection)
  let tagged = false
  let parsedFirst = false
  const sendTags = () => {
    if (tagged) return
    tagged = true
    // Without `more`, older versions of pg write each message alone, and the next waits 40 ms for its ACK.
    const more = true
    connection.parse({ text: tags }, more)
    connection.bind({}, more)
    connection.execute({}, more)
  }
  const parse = (...args) => {
    // The tags go ahead of the Parse, which can wait for a lock. In a pipeline they go behind it,
    // since later queries of that name are already sent and would fail if it timed out.
    if (client.pipeline) parsedFirst = true
    else sendTags()
    connection.parse(...args)
  }
  const bind = (...args) => {
    sendTags()
    connection.bind(...args)
  }
  const error = submit(Object.create(connection, { parse: { value: parse }, bind: { value: bind } }))
  if (tagged) skipReplies(query, connection, parsedFirst)
  return error
}

/** Keeps the replies to the comment from counting as the query's own. */
function skipReplies(query, connection, parsedFirst) {
  const { name, handleEmptyQuery, handleError } = query
  const restore = () => Object.assign(query, { name, handleEmptyQuery, handleError })
  // pg takes any ParseComplete to mean that the running query's name is now prepared.
  if (!parsedFirst) query.name = undefined
  query.handleEmptyQuery = restore
  query.handleError = (...args) => {
    restore()
    delete connection.submittedNamedStatements?.[name]
    return query.handleError(...args)
  }
}

module.exports = { submitBehindTags }
