"""The small database that the end-to-end tests share, with a connection to watch it from."""

from tests.support.wait import wait_until
from tests.support.wire import connect

SCHEMA = """
CREATE TABLE items (id int PRIMARY KEY, name text);
CREATE TABLE orders (item int PRIMARY KEY REFERENCES items DEFERRABLE INITIALLY DEFERRED);
CREATE UNLOGGED TABLE sink (line text);
CREATE VIEW item_names AS SELECT * FROM items;
CREATE SEQUENCE tickets;
CREATE SCHEMA vacant;
GRANT ALL ON items TO PUBLIC;

CREATE FUNCTION noisy(what anyelement) RETURNS int LANGUAGE plpgsql
    AS $$ BEGIN RAISE NOTICE '%', what; RETURN 1; END $$;
CREATE FUNCTION run(command text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN EXECUTE command; END $$;
CREATE FUNCTION broken() RETURNS void LANGUAGE plpgsql AS $$ BEGIN PERFORM nope; END $$;
CREATE FUNCTION tighten() RETURNS void LANGUAGE plpgsql
    AS $$ BEGIN SET statement_timeout = '7s'; SET lock_timeout = '3s'; END $$;
CREATE FUNCTION lift() RETURNS void LANGUAGE plpgsql
    AS $$ BEGIN SET LOCAL statement_timeout = 0; END $$;
CREATE FUNCTION unhurried(name text, really bool) RETURNS void LANGUAGE plpgsql AS $$
DECLARE saved text := current_setting(name);
BEGIN
    IF really THEN PERFORM set_config(name, '1h', false), set_config(name, saved, false); END IF;
END $$;
CREATE FUNCTION stubborn() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    BEGIN PERFORM pg_sleep(30); EXCEPTION WHEN query_canceled THEN NULL; END;
    PERFORM pg_sleep(30);
END $$;
CREATE PROCEDURE nap() LANGUAGE plpgsql AS $$ BEGIN COMMIT; PERFORM pg_sleep(30); END $$;
CREATE PROCEDURE insert_and_commit() LANGUAGE plpgsql
    AS $$ BEGIN INSERT INTO items VALUES (7, 'seven'); COMMIT; END $$;

CREATE TABLE slow_to_commit (seconds float8);
CREATE FUNCTION linger() RETURNS trigger LANGUAGE plpgsql
    AS $$ BEGIN PERFORM pg_sleep(NEW.seconds); RETURN NULL; END $$;
CREATE CONSTRAINT TRIGGER linger AFTER INSERT ON slow_to_commit INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION linger();
"""

RESTORE = """
DROP TABLE IF EXISTS scratch, scratch_copy;
DROP INDEX IF EXISTS scratch_index;
DELETE FROM orders;
DELETE FROM items;
INSERT INTO items VALUES (1, 'one'), (2, 'two'), (3, 'three')
"""


class Shop:
    """Tests may change rows, and create `scratch`, `scratch_copy` and `scratch_index`."""

    def __init__(self, postgres):
        self.postgres = postgres
        self.name = postgres.create_database()
        self.credentials = {
            "user": "postgres",
            "password": postgres.password,
            "database": self.name,
        }
        # Its own limits, because a test changes the server's.
        limits = {"statement_timeout": "10s", "lock_timeout": "10s"}
        self.observer = connect(postgres.host, postgres.port, **self.credentials, **limits)
        self.observer.run(SCHEMA)

    def url(self, server):
        return server.url(database=self.name)

    def restore(self):
        self.observer.run(RESTORE)

    def end_sessions(self):
        """So that no test meets the locks of one that failed."""
        others = (
            "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )
        end = f"SELECT pg_terminate_backend(pid) {others}"
        wait_until(lambda: not self.observer.run(end), interval=0.002)

    def added(self):
        """The keys of the items that have been committed since `restore`."""
        rows = self.observer.run("SELECT id FROM items WHERE id > 3 ORDER BY id")
        return [int(key) for (key,) in rows]

    def _is(self, pid, condition):
        return self.observer.run(f"SELECT FROM pg_stat_get_activity({pid}) WHERE {condition}")

    def wait_for(self, pid, condition, seconds=15):
        """`condition` is SQL on the columns of pg_stat_activity."""
        wait_until(lambda: self._is(pid, condition), seconds, condition)

    def wait_for_sleep(self, pid):
        self.wait_for(pid, "wait_event = 'PgSleep'")

    def wait_for_exit(self, pid):
        wait_until(lambda: not self._is(pid, "true"), 5, "the backend's exit")
