"""A Celery app whose broker and results are files in $FOLDER. Its driver blocks signals."""

import os
import time

import celery.worker.consumer  # noqa: F401  (before the hook, as some apps do)
from celery import Celery, Task
from sqlalchemy import NullPool, create_engine

from pgdeadline.app import current_deadline
from pgdeadline.app.celery import install

folder = os.environ["FOLDER"]
app = Celery(broker="filesystem://", backend=f"file://{folder}/results")
app.conf.broker_transport_options = {
    "data_folder_in": f"{folder}/queue",
    "data_folder_out": f"{folder}/queue",
    "control_folder": f"{folder}/control",
    "polling_interval": 0.02,
}
app.conf.update(
    task_time_limit=500, worker_enable_remote_control=False, worker_prefetch_multiplier=0
)
install()
engine = create_engine(os.environ["DATABASE_URL"], poolclass=NullPool)


def value(sql):
    with engine.connect() as connection:
        return connection.exec_driver_sql(sql).scalar()


def report():
    return current_deadline() - time.time(), value("SELECT current_query()")


class Recording(Task):
    def on_failure(self, *_):
        value("SELECT nextval('failures')")


@app.task(name="plain")
def plain():
    return report()


@app.task(name="limited", soft_time_limit=100, time_limit=200)
def limited():
    return report()


@app.task(name="slow", base=Recording)
def slow():
    value("SELECT pg_sleep(30)")
