import os

import requests
from flask import Flask, request
from sqlalchemy import create_engine, text

from pgdeadline.app import flask, send_deadlines, sqlalchemy

LIMIT = "SELECT in_force('statement_timeout') || ' '"
engine = create_engine(os.environ["DATABASE_URL"].replace("://", "+psycopg://"))
sqlalchemy.install(engine)
app = Flask(__name__)
flask.install(app, timeout=20)


def value(sql):
    with engine.begin() as connection:
        return str(connection.scalar(text(sql)))


@app.get("/slow")
def slow():
    return value("SELECT pg_sleep(30)")


@app.get("/call")
def call():
    with send_deadlines(requests.Session()) as session:
        session.trust_env = False
        reply = session.get(request.args["url"])
    return reply.text, reply.status_code


@app.get("/locked")
def locked():
    return value("SELECT pg_advisory_xact_lock(8)")


@app.get("/stream")
def stream():
    return (value(LIMIT) for _ in range(2))


@app.get("/shop/orders/<int:number>")
def echo(number):
    return value("SELECT current_query()")
