import os

from flask import Flask
from sqlalchemy import create_engine, text

from pgdeadline.app import flask, sqlalchemy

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


@app.get("/locked")
def locked():
    return value("SELECT pg_advisory_xact_lock(8)")


@app.get("/stream")
def stream():
    return (value(LIMIT) for _ in range(2))


@app.get("/shop/orders/<int:number>")
def echo(number):
    return value("SELECT current_query()")
