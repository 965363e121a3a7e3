import os

import httpx
from fastapi import FastAPI, Request
from fastapi.responses import PlainTextResponse, StreamingResponse
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import create_async_engine

from pgdeadline.app import send_deadlines, sqlalchemy
from pgdeadline.app.asgi import DeadlineMiddleware

LIMIT = "SELECT in_force('statement_timeout') || ' '"
engine = create_async_engine(os.environ["DATABASE_URL"].replace("://", "+asyncpg://"))
sync_engine = create_engine(os.environ["DATABASE_URL"].replace("://", "+psycopg://"))
sqlalchemy.install(engine)
sqlalchemy.install(sync_engine)
app = FastAPI()
app.add_middleware(DeadlineMiddleware, timeout=20, cancel_on_disconnect=True)
client = send_deadlines(httpx.AsyncClient(timeout=60, trust_env=False, verify=False))
shop = FastAPI()
app.mount("/shop", shop)


async def value(sql):
    async with engine.begin() as connection:
        return await connection.scalar(text(sql))


def sync_value(sql):
    with sync_engine.begin() as connection:
        return connection.scalar(text(sql))


@app.api_route("/slow", methods=["GET", "POST"])
async def slow(request: Request):
    return await value(f"SELECT pg_sleep(30), {len(await request.body())}")


@app.get("/call")
async def call(url: str):
    reply = await client.get(url)
    return PlainTextResponse(reply.text, reply.status_code)


@app.get("/locked")
def locked():
    return sync_value("SELECT pg_advisory_xact_lock(8)")


@app.get("/stream")
def stream():
    return StreamingResponse(sync_value(LIMIT) for _ in range(2))


@shop.get("/orders/{number}")
def echo(number: int):
    return PlainTextResponse(sync_value("SELECT current_query()"))
