'use strict'

// One copy for `require` and `import`, so that both see the same deadline.
const { deadlineAfter, deadlineAt, job, noDeadline } = require('./context')
const { deadlineErrors, deadlineMiddleware } = require('./express')
const { deadlineHeaders } = require('./headers')
const { instrument } = require('./instrument')
const { tag } = require('./tags')

module.exports = {
  deadlineAfter,
  deadlineAt,
  deadlineErrors,
  deadlineHeaders,
  deadlineMiddleware,
  instrument,
  job,
  noDeadline,
  tag,
}
