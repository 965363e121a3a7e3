"""Other drivers' spellings, service files, and what the app is given in their place."""

import os
from math import inf
from pathlib import Path

import pytest
from sqlalchemy import create_engine

from pgdeadline.cli.errors import CommandError
from pgdeadline.cli.settings import load_settings
from pgdeadline.cli.url import DatabaseUrl, app_environment, app_url, runs_node
from pgdeadline.net.config import Address, Config, Host, Upstream

TCP = Address("127.0.0.1", 7)
UNIX = Address("/proxy", 7)
FACTORY = "sslfactory=org.postgresql.ssl."


@pytest.fixture(autouse=True)
def empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("pgdeadline.cli.url.services._SYSTEM_FOLDERS", ())


def upstream(url, node=False, **environ):
    return DatabaseUrl.parse(url).upstream(environ, Path("/app"), node)


def through(url, listen=TCP, **environ):
    config = Config(upstream(url, **environ), listen)
    return str(DatabaseUrl.parse(url).through(listen, environ, config))


def environment(**environ):
    settings = load_settings({}, environ)
    return app_environment(settings.url, TCP, environ, settings.config)


@pytest.mark.parametrize(
    ("url", "rewritten"),
    [
        (
            "postgresql+pg8000://al@/db?unix_sock=/pg/.s.PGSQL.5432",
            "postgresql+pg8000://al@/db?unix_sock=/proxy/.s.PGSQL.7",
        ),
        ("ecto://al@x/db?socket_dir=/pg", "ecto://al@localhost:7/db?socket_dir=/proxy"),
        (
            "ecto://al@x/db?socket=/pg/.s.PGSQL.5432",
            "ecto://al@localhost:7/db?socket=/proxy/.s.PGSQL.7",
        ),
        ("psql://al@//pg/db", "psql://al@:7//proxy/db"),
        ("socket://al:pw@/pg?db=db", "postgresql://al:pw@/db?host=/proxy&port=7"),
        ("/pg db", "postgresql:///db?host=/proxy&port=7"),
        ("dbname = db host='/pg'", "host=/proxy port=7 dbname=db"),
    ],
)
def test_spellings_of_a_socket(url, rewritten):
    assert (str(upstream(url)), upstream(url).dbname) == ("/pg/.s.PGSQL.5432", "db")
    assert through(url, UNIX) == rewritten
    for listen in (TCP, UNIX):
        assert str(upstream(through(url, listen))) == str(listen)


@pytest.mark.parametrize(
    ("url", "rewritten"),
    [
        ("postgres://a:1,b/db?", "postgres://127.0.0.1:7,127.0.0.1:7/db?"),
        ("postgres:///db?host=a:1&host=b&", "postgres:///db?"),
        ("postgres:///db?host=a,b&port=1,&", "postgres:///db?"),
        ("host=a,b port=1, ", "host=127.0.0.1,127.0.0.1 port=7,7 "),
    ],
)
def test_a_proxy_that_cannot_find_the_primary_is_named_for_each_host(url, rewritten):
    target = "target_session_attrs=primary"
    lists = "&host=127.0.0.1,127.0.0.1&port=7,7" if "///" in url else ""
    assert str(upstream(url + target)) == "a:1,b:5432"
    assert through(url + target) == rewritten + target + lists
    assert str(upstream(through(url + target, PGUSER="al", PGPASSWORD="pw"))) == str(TCP)
    assert str(upstream(through(url + "target_session_attrs=any"))) == str(TCP)


def test_a_socket_folder_is_a_host_that_rails_can_parse():
    listen = Address("/tmp/a_b~", 7)
    url = through("postgres://al@%2Fpg/db", listen)
    assert url == "postgres://al@%2Ftmp%2Fa%5Fb%7E:7/db" and str(upstream(url)) == str(listen)


def test_sqlalchemy_reads_the_proxy_named_twice():
    url = "postgresql+psycopg://al@/db?host=a:1&host=b:2&target_session_attrs=primary"
    engine = create_engine(through(url))
    _, arguments = engine.dialect.create_connect_args(engine.url)
    assert (arguments["host"], arguments["port"]) == ("127.0.0.1,127.0.0.1", "7,7")


def test_jdbc():
    url = (
        "jdbc:postgresql://a,b:2/db?user=al&password=p+w&targetServerType=preferSecondary"
        "&loadBalanceHosts=true&connectTimeout=3&socketTimeout=9&channelBinding=disable"
    )
    assert upstream(url) == Upstream(
        (Host(Address("a", 5432), password="p w"), Host(Address("b", 2), password="p w")),
        channel_binding="disable",
        target_session_attrs="prefer-standby",
        load_balance_hosts="random",
        connect_timeout=3,
        user="al",
        dbname="db",
    )
    assert through(url) == url.replace("a,b:2", str(TCP)).removesuffix("&channelBinding=disable")
    assert str(upstream("jdbc:postgresql:db")) == "localhost:5432"
    with pytest.raises(CommandError, match="--listen"):
        app_environment(DatabaseUrl.parse(url), UNIX, {}, Config(upstream(url)))


def test_every_key_of_the_upstream():
    found = upstream(
        "host=a hostaddr=192.0.2.1 sslmode=require sslcrldir=crls sslpassword=pw sslsni=0"
        " sslcertmode=disable ssl_min_protocol_version=tlsv1.3 ssl_max_protocol_version=TLSv1.3"
        " requirepeer=postgres require_auth=!password,!md5,!none connect_timeout=0",
        PGSSLNEGOTIATION="direct",
        PGOPTIONS="-c a=b",
    )
    assert found == Upstream(
        (Host(Address("a", 5432), "192.0.2.1"),),
        "require",
        sslcrldir="/app/crls",
        sslpassword="pw",
        sslsni=False,
        sslcertmode="disable",
        sslnegotiation="direct",
        ssl_min_protocol_version="TLSv1.3",
        ssl_max_protocol_version="TLSv1.3",
        requirepeer="postgres",
        require_auth=frozenset({"scram-sha-256", "gss", "sspi", "oauth"}),
        connect_timeout=inf,
        options="-c a=b",
    )


@pytest.mark.parametrize(
    ("query", "environ", "others", "node"),
    [
        ("", {}, "prefer", "prefer"),
        ("ssl=true", {}, "verify-full system", "verify-full system"),
        ("ssl=1&sslrootcert=/ca", {}, "verify-full /ca", "verify-full /ca"),
        ("ssl=false", {"PGSSLMODE": "require"}, "disable", "disable"),
        ("sslmode=require", {}, "require", "verify-full system"),
        ("sslmode=prefer", {}, "prefer", "verify-full system"),
        ("sslmode=verify-ca&sslrootcert=/ca", {}, "verify-ca /ca", "verify-full /ca"),
        ("sslrootcert=/ca", {}, "prefer /ca", "verify-full /ca"),
        ("", {"PGSSLMODE": "require"}, "require", "verify-full system"),
        ("", {"PGREQUIRESSL": "1"}, "require", "require"),
        ("ssl=true&sslmode=no-verify", {}, "require", "require"),
        ("sslmode=no-verify", {"PGSSLROOTCERT": "/ca"}, "require", "require"),
        ("sslmode=require&uselibpqcompat=true", {}, "require", "require"),
        ("sslmode=require&sslaccept=accept_invalid_certs", {}, "require", "require"),
        ("ssl=true", {"NODE_TLS_REJECT_UNAUTHORIZED": "0"}, "verify-full system", "require"),
        (f"ssl=true&{FACTORY}NonValidatingFactory", {}, "require", "require"),
        (f"{FACTORY}DefaultJavaSSLFactory", {}, "verify-full system", "verify-full system"),
    ],
)
def test_the_server_is_checked_as_the_driver_would(query, environ, others, node):
    for is_node, expected in ((False, others), (True, node)):
        found = upstream(f"postgres://h?{query}", is_node, **environ)
        assert f"{found.sslmode} {found.sslrootcert or ''}".strip() == expected


@pytest.mark.parametrize(("variable", "mode"), [("disable", "prefer"), ("require", "require")])
def test_pgsslmode_does_not_weaken_jdbc(variable, mode):
    url = "jdbc:postgresql://h/db"
    assert upstream(url, PGSSLMODE=variable).sslmode == mode
    assert through(url, PGSSLMODE=variable) == "jdbc:postgresql://127.0.0.1:7/db"


def test_node_commands(tmp_path):
    for name, line in (("migrate", "#!/usr/bin/env -S node --flag"), ("manage", "#!/bin/python")):
        (tmp_path / name).touch(0o700)
        (tmp_path / name).write_text(f"{line}\nnode\n")
    environ = {"PATH": str(tmp_path)}
    for command in (["/bin/node"], ["pnpm", "dev"], ["migrate"], ["sh", "-c", "cd a&&npm start"]):
        assert runs_node(command, environ), command
    for command in ([], ["manage"], ["python", "node"], ["sh", "-c", "psql"], ["gone"]):
        assert not runs_node(command, environ), command


@pytest.fixture
def services(tmp_path):
    path = tmp_path / ".pg_service.conf"
    path.write_text(
        "[shop]\nhost=a\nhostaddr=192.0.2.1\nport=1\nsslmode=require\n"
        "dbname=shop\nuser=al\npassword=p w\n"
    )
    return path


def test_a_service_file_as_an_editor_saves_it(services):
    clean = upstream("service=shop")
    text = services.read_text()
    services.write_text(text.replace("=", " = ").replace("host", "Host"), "utf-8-sig", None, "\r\n")
    assert upstream("service=shop") == clean
    for content, fix in [
        (text.encode("utf-16"), "UTF-8"),
        (b"[shop]\nhunter2\n", "line 2: write key=value"),
        (b"[shop]\nhost='a'\n", "quotes"),
        (b"[shop]\nhost=a # hunter2\n", "comments on lines of their own"),
        (b"[shop]\nhost=a\xc2\xa0b\n", r"U\+00A0"),
        (b"[shop]\nldap://a/b?c=hunter2\n", "LDAP"),
    ]:
        services.write_bytes(content)
        with pytest.raises(ValueError, match=fix) as caught:
            upstream("service=shop")
        assert "hunter2" not in str(caught.value)


def test_a_service_is_written_out_for_the_app(services):
    assert through("postgres://bo@b?service=shop") == (
        "postgres://bo@127.0.0.1:7/shop?sslmode=disable&password=p%20w"
    )
    services.write_text("[shop]\nhost=a\nsslmode=require\n")
    assert through("service=shop") == "host=127.0.0.1 port=7 service=shop sslmode=disable"


def test_a_command_gets_service_files_that_lead_to_the_proxy(services):
    others = "[other]\nhost=b\nsslmode=require\n[broken]\nx\n"
    services.write_text(services.read_text() + others)
    shop = "[shop]\ndbname=shop\nuser=al\npassword=p w\nhost=127.0.0.1\nport=7\n"
    changed = environment(PGSERVICE="other", DATABASE_URL="postgres://?service=shop")
    assert Path(changed["PGSERVICEFILE"]).read_text() == shop + others
    assert changed["DATABASE_URL"] == "postgres://127.0.0.1:7?service=shop"
    assert changed["PGSERVICE"] == "other"

    changed = environment(PGSERVICE="shop", PGUSER="bo")
    assert Path(changed.pop("PGSERVICEFILE")).read_text() == shop + others
    login = {"PGDATABASE": "shop", "PGUSER": "al", "PGPASSWORD": "p w"}
    assert changed == login | {"PGHOST": "127.0.0.1", "PGPORT": "7", "PGCHANNELBINDING": "disable"}


def test_variables_that_name_another_server_still_lead_there_as_safely():
    changed = environment(DATABASE_URL="postgres://a/db", PGHOST="b", PGSSLROOTCERT="system")
    assert (changed["PGHOST"], changed["PGSSLMODE"]) == ("b", "verify-full")
    assert "PGPORT" not in changed
    assert changed["DATABASE_URL"] == "postgres://127.0.0.1:7/db?sslmode=disable"


def test_gssencmode_in_the_environment_is_refused():
    with pytest.raises(CommandError, match=r"from PGHOST.*PGGSSENCMODE.*use sslmode"):
        environment(PGHOST="a", PGGSSENCMODE="require")


@pytest.mark.parametrize(("auth", "stays"), [("passthrough", True), ("password", False)])
def test_require_auth_is_for_whoever_logs_in_to_postgres(auth, stays):
    url, environ = "postgres://a?require_auth=md5", {"PGREQUIREAUTH": "md5"}
    config = Config(upstream(url), tls_cert="tls.crt", auth=auth)
    changed = app_environment(DatabaseUrl.parse(url), TCP, environ, config)
    assert ("require_auth" in changed["DATABASE_URL"], "PGREQUIREAUTH" in changed) == (stays, stays)


def test_the_copy_of_the_password_file_is_private(tmp_path):
    (tmp_path / ".pgpass").touch(0o600)
    (tmp_path / ".pgpass").write_text("b:*:*:al:other\na:5432:*:al:pw")
    path = environment(DATABASE_URL="postgres://a")["PGPASSFILE"]
    assert os.stat(path).st_mode & 0o777 == 0o600
    assert Path(path).read_text() == "127.0.0.1:7:*:al:pw\nb:*:*:al:other\na:5432:*:al:pw"


@pytest.mark.parametrize(
    ("text", "own"), [("host=a", False), ("postgres://a/", False), ("postgres://a/b", True)]
)
def test_the_app_keeps_its_url_if_the_upstream_is_only_a_server(text, own):
    old = "postgres://al@old/db"
    assert str(app_url(DatabaseUrl.parse(text), {"DATABASE_URL": old})) == (text if own else old)


def test_an_app_gets_keywords_only_if_it_had_them():
    words = "host=a,b user=al password='p@ /w' dbname=b/c options='-c a=b'"
    url = "postgresql://al:p%40%20%2Fw@/b%2Fc?host=a,b&options=-c%20a%3Db"
    assert upstream(url) == upstream(words)
    for had, gets in (("", url), ("postgres://old", url), ("host=old", words)):
        assert str(app_url(DatabaseUrl.parse(words), {"DATABASE_URL": had})) == gets
