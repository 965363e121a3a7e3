"""The examples of docs/node.md, as printed, in a project that installed the package as printed."""

import re
import subprocess
from pathlib import Path

import pytest

from pgdeadline.cli.scratch.system import free_port
from tests.compat.runtimes import node, orm_modules, report

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/node.md").read_text()
[INSTALL] = re.findall(r"(?s)```sh\n(.*?)```", PAGE)
APP, ORMS, BLOCK, JOB, FETCH = re.findall(r"(?s)```js\n(.*?)```", PAGE)
SCHEMA = """
CREATE VIEW orders AS SELECT 1 AS id, current_query() AS text;
CREATE VIEW echo AS TABLE orders;
"""
PROGRAM = f"""
import Knex from 'knex'
import {{ drizzle }} from 'drizzle-orm/node-postgres'
import {{ PrismaPg }} from '@prisma/adapter-pg'
import {{ PrismaClient }} from '@prisma/client'
import {{ deadlineAfter, deadlineHeaders, job }} from 'pgdeadline'
{APP.replace("3000", "process.env.PORT, '127.0.0.1'")}
{ORMS}
const seen = {{}}
seen.code = await (async () => {{ {BLOCK} }})().catch((error) => error.code)

const url = `http://127.0.0.1:${{process.env.PORT}}/orders/1`
seen.late = (await deadlineAfter(-1, async () => {FETCH})).status
seen.request = (await (await fetch(url)).json())[0].text

const within = (work) => deadlineAfter(30_000, work, {{ route: 'orm' }})
seen.knex = (await within(() => knex('echo')))[0].text
seen.drizzle = (await within(() => db.execute('TABLE echo'))).rows[0].text
seen.prisma = (await within(() => prisma.echo.findMany()))[0].text

async function sendReminders() {{
  seen.job = (await pool.query('TABLE echo')).rows[0].text
  process.stdout.write(JSON.stringify(seen), () => process.exit())
}}
const setInterval = (work) => setTimeout(work) // without the minute's wait
deadlineAfter(-1, () => {JOB})
"""


@pytest.mark.parametrize("postgres", ["system"], indirect=True)
def test_the_examples_carry_their_deadlines(postgres, proxy, database, tmp_path):
    postgres.sql(SCHEMA, database=database)
    (tmp_path / "node_modules").symlink_to(orm_modules())
    project = tmp_path / "shop"
    project.mkdir()
    (project / "package.json").write_text("{}")
    (project / "clients").symlink_to(ROOT / "clients")
    offline = node("", npm_config_offline="true", npm_config_audit="false")["env"]
    subprocess.run(INSTALL, shell=True, cwd=project, env=offline, check=True)
    (project / "app.mjs").write_text(PROGRAM)
    url = proxy.url(database=database)
    seen = report(node(project / "app.mjs", DATABASE_URL=url, PORT=str(free_port())))
    assert (seen.pop("code"), seen.pop("late")) == ("57014", 504)
    routes = {name: re.search(r"deadline='\d+',route='(.*?)'", seen[name])[1] for name in seen}
    orms = dict.fromkeys(["knex", "drizzle", "prisma"], "orm")
    assert routes == {"request": "/orders/=id", "job": "sendReminders"} | orms
