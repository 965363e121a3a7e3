"""Reads a text as a session does when it has met that text before."""

from pgdeadline.sql.text_reader import read_text


def read_statement(text, dialect):
    read_text(text, dialect)
    return read_text(text, dialect)[0]
