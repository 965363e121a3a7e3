"""What the example files of 0.1.0 mean to the pgdeadline that is installed.

With 0.1.0 on the path, `python -m tests.released.meaning` prints 0.1.0/meaning.json.
"""

import json
import shutil
import tempfile
from math import inf
from pathlib import Path

import trustme

from pgdeadline.cli.settings import load_settings
from pgdeadline.net.reload import load_policies
from pgdeadline.policy.budget import Transaction, budget_for
from pgdeadline.sql.reader import dialect, read_in_full

EXAMPLES = Path(__file__).with_name("0.1.0")
SETTINGS = """listen metrics policies workers connect_timeout login_timeout cancel_grace
    give_up_after goodbye_grace drain_timeout tls_cert tls_key tls_required auth
    allow_passwordless"""
RULE = """mode default max margin floor lock lock_share transaction idle_in_transaction set_local
    tag_application_name lock_attempts lock_backoff"""
LIMITS = "connections concurrency queue queue_timeout idle_session max_lifetime"
USERS = "web web_eu jobs jobs_1 migrations migrations_1 reports reports_bi shop shop_web al"
STATEMENTS = ("SELECT 1", "SELECT 1 /*timeout=1h*/", "ALTER TABLE t ADD c int")


def _plain(value, root):
    return str(getattr(value, "name", value)).removeprefix(f"{root}/")


def _fields(thing, names, root=""):
    values = {name: getattr(thing, name) for name in names.split()}
    return " ".join(f"{k}={_plain(v, root)}" for k, v in values.items() if v not in (None, inf))


def _settings(file, root):
    config = load_settings({}, {"DATABASE_URL": "postgresql://db.example.com"}, str(file)).config
    server = getattr(config.upstream, "address", config.upstream)  # as 0.1.0 has it, or a list
    yield "upstream", f"{server} {_fields(config.upstream, 'sslmode sslrootcert', root)}"
    yield "settings", _fields(config, SETTINGS, root)


def _budget(sql, rule):
    statement, transaction = read_in_full(sql.encode(), dialect("UTF8", True)), Transaction(0.0)
    transaction.limit(rule)
    budget = budget_for(statement, transaction, rule, False)
    left = budget.left(0.0, 0.0) if budget else inf
    return f"{left:g}/{budget.lock_left(left) if budget else inf:g}"


def _policies(folder):
    policies = load_policies(str(folder))
    for database in ("shop", "other"):
        tenants = [f"{user}={policies.for_login(user, database).name}" for user in USERS.split()]
        yield f"logins to {database}", " ".join(tenants)
    for name, tenant in sorted(policies.tenants.items()):
        yield f"{name} limits", _fields(tenant.limits, LIMITS)
        yield f"{name} tenant_tags", " ".join(tenant.tenant_tags)
        for route in ("", *(key.replace("*", "x") for key in tenant.routes)):
            rule = policies.rule(tenant, route)
            where = f"{name} route '{route}'"
            yield where, _fields(rule, RULE)
            slots = [_fields(each, "concurrency queue queue_timeout") for each in rule.slots]
            yield f"{where} slots", " ".join(slots)
            yield f"{where} budgets/locks", " ".join(_budget(sql, rule) for sql in STATEMENTS)


def installed(folder):
    """A copy of the examples, with the certificate that one of them names."""
    shutil.copytree(EXAMPLES, folder, dirs_exist_ok=True)
    trustme.CA().cert_pem.write_to_path(folder / "docs/ca.pem")
    return folder


def meaning(root):
    found = {}
    for file in sorted(root.glob("*/pgdeadline.toml")):
        found[f"{file.parent.name}/{file.name}"] = dict(_settings(file, root))
    for folder in sorted(root.glob("*/tenants")):
        found[f"{folder.parent.name}/tenants"] = {k: v for k, v in _policies(folder) if v}
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        print(json.dumps(meaning(installed(Path(name))), indent=1))
