'use strict'

const said = new Set() // holds only this package's own few messages

function warnOnce(message) {
  if (said.has(message)) return
  said.add(message)
  process.emitWarning(`pgdeadline: ${message}`)
}

module.exports = { warnOnce }
