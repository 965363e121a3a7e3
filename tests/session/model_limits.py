"""What the proxy's SQL about statement_timeout and lock_timeout does in the model of Postgres."""

import re

READ = (
    r"(?:set_config\('(?P<copy>\w+\.\w+)',)?(?:"
    r"CASE current_setting\('(?P<restored>\w+)'\) WHEN '(?P<ours>\w+)' "
    r"THEN set_config\('(?P=restored)',"
    r"(?:'(?P<own>\d+)'|current_setting\('(?P<source>[\w.]+)'\)),true\) ELSE .*? END"
    r"|current_setting\('(?P<read>\w+)'\)|NULL)"
)
TIGHTEN = (
    r"CASE WHEN nullif\(current_setting\('(?P<name>\w+)'\),'0'\)::interval<'(?P<bound>\d+)ms'"
    r"(?: AND\(current_setting\('(?P=name)'\)<>ALL\('\{(?P<leaks>.*?)\}'\)"
    r"OR current_setting\('(?P=name)'\)=set_config\('(?P=name)',NULL,true\)\))? THEN NULL "
    r"ELSE\(ARRAY\[set_config\('(?P=name)',NULL,true\),"
    r"set_config\('(?P=name)','(?P<new>\d+)ms',true\)\]\)\[1\]END"
)
COLUMN = re.compile(rf"{TIGHTEN}|(?P<replace>CASE WHEN current_setting\('\w+'\)=ANY.*?END)|{READ}")
REPLACE = re.compile(
    r"CASE WHEN current_setting\('(\w+)'\)=ANY\('\{([\w,]*)\}'\)THEN set_config\('\1',(?:'(\w+)'"
    r"|\('\{(.*?)\}'::text\[\]\)\[array_position\('\{\2\}'::text\[\],current_setting\('\1'\)\)\])"
    r",(true|false)\)(?:WHEN nullif\(current_setting\('\1'\),'0'\)::interval<'(\d+)ms' "
    r"THEN NULL ELSE set_config\('\1','\6ms',true\))?END"
)
MEND = re.compile(
    r"CASE current_setting\('(\w+)'\)WHEN CASE WHEN (.*?END) IS NOT NULL "
    r"THEN set_config\('\1',NULL,true\)END THEN set_config\('\1',NULL,false\)END"
)
DEFAULT = re.compile(r"SELECT set_config\('(\w+)',NULL,true\)")
UNITS = (("min", 60_000), ("s", 1000), ("ms", 1))


def shown(value):
    unit, size = next(unit for unit in UNITS if value % unit[1] == 0)
    return f"{value // size}{unit}" if value else "0"


def select(server, sql):
    """Gives its one row."""
    if mends := MEND.findall(sql):
        return [_mend(server, *each) for each in mends]
    if default := DEFAULT.match(sql):
        return [_reset_locally(server, default[1])]
    values = [_column(server, column) for column in COLUMN.finditer(sql)]
    assert values, sql
    return values


def check(server, sql):
    """Gives a row for each limit that is set for the session, and resets those that it lists."""
    rows, listed = [], re.search(r"ANY\('\{(.*?)\}'", sql)[1].split(",")
    for name, default in server.defaults.items():
        values = [name, str(server.session[name]), str(default)]
        rows += [[*values, None]] if server.session[name] != default else []
        if ":".join(values) in listed:
            server.set(name, default)
    return rows


def _column(server, column):
    if column["replace"]:
        return _replace(server, column["replace"])
    if column["name"]:
        return _tighten(server, column)
    name = column["restored"] or column["read"]
    if column["restored"] and shown(server.setting(name)) == column["ours"]:
        source = column["source"]
        server.give(name, server.local[source] if source else int(column["own"]))
    if column["copy"]:
        server.local[column["copy"]] = server.setting(name)
    return shown(server.setting(name)) if name else None


def _tighten(server, column):
    name = column["name"]
    found, default = server.setting(name), server.defaults[name]
    has_leaked = shown(found) in (column["leaks"] or "").split(",") and found != default
    if 0 < found < int(column["bound"]) and not has_leaked:
        return None
    server.give(name, int(column["new"]))
    return shown(default)


def _reset_locally(server, name):
    server.give(name, server.defaults[name])
    return shown(server.defaults[name])


def _replace(server, column):
    name, found, new, choices, is_local, spare = REPLACE.fullmatch(column).groups()
    found, current = found.split(","), shown(server.setting(name))
    if current in found:
        new = new or choices.split(",")[found.index(current)]
    elif spare and not 0 < server.setting(name) < int(spare):
        new = spare
    else:
        return None
    number, unit = re.fullmatch(r"(\d+)(\w*)", new).groups()
    value = int(number) * dict(UNITS)[unit or "ms"]
    (server.give if is_local == "true" else server.set)(name, value)
    return shown(value)


def _mend(server, name, column):
    before = server.setting(name)
    if _replace(server, column) and before == server.defaults[name]:
        server.set(name, server.defaults[name])
