'use strict'

// One copy for `require` and `import`, so that both see the same deadline.
const { deadlineAfter, deadlineAt, noDeadline, tag } = require('./context')
const { deadlineErrors, deadlineMiddleware } = require('./express')
const { instrument } = require('./pg')

module.exports = { deadlineAfter, deadlineAt, deadlineErrors, deadlineMiddleware, instrument, noDeadline, tag }
