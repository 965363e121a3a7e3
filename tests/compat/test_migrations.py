"""A Django migration waits out a long reader without holding up the table's traffic."""

import subprocess
import sys

MIGRATE = """
import sys
import django
from django.conf import settings

host, port, name, password = sys.argv[1:]
database = {"HOST": host, "PORT": port, "NAME": name, "USER": "postgres", "PASSWORD": password}
settings.configure(
    INSTALLED_APPS=["shelf"],
    DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **database}},
)
django.setup()
from django.core.management import call_command
from django.db import connection

connection.ensure_connection()
connection.connection.add_notice_handler(lambda notice: print(notice.message_primary, flush=True))
call_command("migrate", fake_initial=True, verbosity=0)
"""
MIGRATION = """
from django.db import migrations, models

class Migration(migrations.Migration):
    dependencies = {}
    operations = [migrations.{}]
"""
CREATE = 'CreateModel("Book", [("id", models.IntegerField(primary_key=True))])'
ADD = 'AddField("Book", "pages", models.IntegerField(default=7))'


def test_django_migrates_past_a_long_reader(postgres, database, start_proxy, tmp_path):
    policies, steps = tmp_path / "policies", tmp_path / "shelf" / "migrations"
    policies.mkdir()
    steps.mkdir(parents=True)
    (policies / "default.toml").write_text(
        '[budget]\nlock = "50ms"\n[lock_retry]\nattempts = 12\nbackoff = "20ms"\n'
    )
    for package in (steps, steps.parent):
        (package / "__init__.py").touch()
    (steps / "0001_create.py").write_text(MIGRATION.format([], CREATE))
    (steps / "0002_add.py").write_text(MIGRATION.format([("shelf", "0001_create")], ADD))
    proxy = start_proxy(postgres, "--policies", policies)
    command = [sys.executable, "-c", MIGRATE, proxy.host, str(proxy.port), database]

    with postgres.connect(database=database) as reader, postgres.connect(database=database) as app:
        app.execute("CREATE TABLE shelf_book (id int PRIMARY KEY); SET lock_timeout = '2s'")
        reader.execute("BEGIN; SELECT FROM shelf_book")
        with subprocess.Popen(
            [*command, postgres.password], cwd=tmp_path, stdout=subprocess.PIPE, text=True
        ) as django:
            for attempt in (2, 3, 4):
                assert f"attempt {attempt} of 12" in django.stdout.readline()
                app.execute("INSERT INTO shelf_book VALUES (%s)", [attempt])
            reader.execute("COMMIT")
            django.communicate(timeout=60)
        assert django.returncode == 0
        assert app.execute("SELECT pages FROM shelf_book").fetchall() == [(7,)] * 3
        assert app.execute("SELECT count(*) FROM django_migrations").fetchone() == (2,)
