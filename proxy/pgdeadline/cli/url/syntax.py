"""The two forms of a connection string: a URL, and libpq's `key=value` words.

The parts of a URL stay as they were typed. Drivers differ in how they decode them, so encoding
them afresh could change their meaning. For the same reason `urlsplit` is of no use: unlike libpq,
it ends a password at `#` or `?`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Final, Self
from urllib.parse import quote, unquote

BARE_URL: Final = "postgresql://"
ENCODE: Final = "percent-encode any / ? @ : in the user or password (%2F %3F %40 %3A)"

_FORMS: Final = "write postgresql://HOST:PORT/DATABASE, or host=HOST port=PORT dbname=DATABASE"
_URL: Final = re.compile(
    r"(?P<scheme>[\w+:.-]+)://(?P<login>[^/?:]*(?::[^/]*)?@)?"
    r"(?P<server>[^/?]*)(?P<path>/[^?]*)?(?:\?(?P<query>.*))?"
)
_SCHEME: Final = re.compile(
    r"(?i)(jdbc:|prometheus_)?(postgres(ql)?|postgis|pgsql|psql|pg|ecto|timescale(gis)?)(\+\w+)?"
)
_SERVER: Final = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:\[\]]*))(?::(?P<port>[^:]*))?")
_WORD: Final = re.compile(
    r"(?as)(?P<key>[\w.]+)\s*=\s*+"
    r"(?:'(?P<quoted>(?:\\.|[^\\'])*+)'|(?!')(?P<plain>(?:\\.?|[^\\\s])*+))\s*"
)
_SECRET_KEY: Final = re.compile(r"passw|^p(ass|wd)$|secret|token|_key$|^sslfactoryarg$")
_SWALLOWED_SECRET: Final = re.compile(r"(?i)password\s*=|://.*@")  # as in `user= password=x`


@dataclass(frozen=True, slots=True, repr=False)
class ConnectionString:
    scheme: str  # empty in the keyword form, which has only parameters
    login: str  # with its `@`, or empty
    server: str
    path: str  # with its `/`, or empty
    parameters: tuple[str, ...]  # each `key=value`

    @classmethod
    def parse(cls, text: str) -> Self:
        text = _as_url(text.lstrip())
        if "\0" in text or ("%00" in text and not _WORD.match(text)):
            raise ValueError("has a zero byte: remove it")
        if _WORD.match(text):
            return cls("", "", "", "", tuple(_word(*pair) for pair in _read_words(text)))
        match = _URL.fullmatch(text.rstrip())
        if not match or not _SCHEME.fullmatch(match["scheme"]):
            raise ValueError(f"not a Postgres URL: {_FORMS}")
        login, path = match["login"] or "", match["path"] or ""
        parameters = tuple(filter(None, (match["query"] or "").split("&")))
        if "@" in path or any("@" in each.partition("=")[0] for each in parameters):
            raise ValueError(f"the URL has an @ after its host: {ENCODE}")
        return cls(match["scheme"], login, match["server"], path, parameters)

    def __str__(self) -> str:
        if not self.scheme:
            return " ".join(self.parameters)
        query = "?" + "&".join(self.parameters) if self.parameters else ""
        return f"{self.scheme}://{self.login}{self.server}{self.path}{query}"

    @property
    def driver(self) -> str:
        """`jdbc`, or SQLAlchemy's name for the driver. Empty if the scheme does not tell."""
        scheme = self.scheme.lower()
        return "jdbc" if scheme.startswith("jdbc:") else scheme.partition("+")[2]

    def as_url(self) -> Self:
        if self.scheme:
            return self
        options = dict(self.pairs())
        login = [options.pop(key, "") for key in ("user", "password")]
        user, password, name = (
            quote(each, safe="", errors="surrogateescape")
            for each in (*login, options.pop("dbname", ""))
        )
        at = f"{user}:{password}@" if password else user and f"{user}@"
        url = replace(self, scheme="postgresql", login=at, path=f"/{name}")
        return replace(url, parameters=tuple(url.spell(*pair) for pair in options.items()))

    def masked(self) -> Self:
        user, colon, _ = self.login.partition(":")
        parameters = tuple(
            f"{typed.partition('=')[0]}=***"
            if _SECRET_KEY.search(key) or _SWALLOWED_SECRET.search(value)
            else typed
            for typed, (key, value) in zip(self.parameters, self.pairs(), strict=True)
        )
        return replace(self, login=f"{user}:***@" if colon else self.login, parameters=parameters)

    def pairs(self) -> list[tuple[str, str]]:
        """The parameters, decoded, with their keys in lower case."""
        if not self.scheme:
            return [(key.lower(), value) for key, value in _read_words(str(self))]
        typed = self.parameters
        if self.driver == "jdbc":
            typed = tuple(each.replace("+", "%20") for each in typed)
        parts = (each.partition("=") for each in typed)
        return [(decode(key).lower(), decode(value)) for key, _, value in parts]

    def before_parameters(self) -> dict[str, str]:
        """What the rest of a URL says, in libpq's keys."""
        user, _, password = self.login.removesuffix("@").partition(":")
        servers = [_SERVER.fullmatch(each) for each in self.server.split(",")]
        if not all(servers):
            raise ValueError(f"cannot read the URL's host: put IPv6 in [brackets], and {ENCODE}")
        parts = {
            "user": user,
            "password": password,
            "host": ",".join(each["ipv6"] or each["host"] for each in servers if each),
            "port": ",".join(each["port"] or "" for each in servers if each),
            "dbname": self.path[1:],
        }
        return {key: decode(value) for key, value in parts.items() if value}

    def spell(self, key: str, value: str) -> str:
        """A parameter in this string's form."""
        if not self.scheme:
            return _word(key, value)
        return f"{key}={quote(value, safe='/,', errors='surrogateescape')}"


def decode(text: str) -> str:
    return unquote(text.strip(" "), errors="surrogateescape")


def _read_words(text: str) -> Iterator[tuple[str, str]]:
    at = 0
    while at < len(text):
        match = _WORD.match(text, at)
        if not match:
            raise ValueError(
                "cannot read the key=value words: put a value with spaces in 'single quotes', "
                "and a backslash before each ' or \\ in it"
            )
        yield match["key"], re.sub(r"(?s)\\(.?)", r"\1", match["quoted"] or match["plain"] or "")
        at = match.end()


def _word(key: str, value: str) -> str:
    if re.fullmatch(r"[^\s'\\]+", value):
        return f"{key}={value}"
    escaped = re.sub(r"['\\]", r"\\\g<0>", value)
    return f"{key}='{escaped}'"


def _as_url(text: str) -> str:
    """The short forms of JDBC and node-postgres, as URLs that the same driver takes."""
    if match := re.fullmatch(r"jdbc:postgresql:(?!//)/?(.*)\s*", text):
        return f"jdbc:postgresql://localhost/{match[1]}"
    if match := re.fullmatch(r"(/[^\s@=]*)(?: ([^\s=]+))?\s*", text):
        return f"{BARE_URL}/{quote(match[2] or '')}?host={quote(match[1])}"
    if match := re.fullmatch(r"socket:(?://([^/]*@)?)?(/[^?@]*?)(?:\?(.*))?\s*", text):
        query = re.sub(r"(^|&)encoding=", r"\1client_encoding=", match[3] or "").split("&")
        name = next((each[3:] for each in query if each.startswith("db=")), "")
        rest = [each for each in query if not each.startswith("db=")]
        return f"{BARE_URL}{match[1] or ''}/{name}?" + "&".join([*rest, f"host={match[2]}"])
    return text
