"""Rails and pgx 5 from Debian releases that may be newer than this machine's. It needs no root.

    subprocess.run([*ruby(), program])
    go("build", "-o", "app", cwd=folder)

`python -m tests.recipes.install` fills the cache, and says which versions it holds.
"""

import functools
import sys
import tempfile
from pathlib import Path

from pgdeadline.cli.scratch.cache import cached
from pgdeadline.cli.scratch.system import ScratchError, clean_env, run

PROGRAMS = Path(__file__).with_name("programs")
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
RAILS = ("trixie", "ruby-railties", "ruby-activerecord", "ruby-activejob", "ruby-pg")
PGX = ("forky", "golang-go", "golang-github-jackc-pgx-v5-dev")  # no earlier release has pgx 5


@functools.cache
def debian(suite, *packages):
    """A folder with these packages of a release, and all that they need, down to its libc."""

    def unpack(folder):
        wanted = ("--format=$(REPO_URI)", "--no-release-info", "Created-By: Packages")
        mirrors = run("apt-get", "indextargets", *wanted).split()
        mirror = next((each for each in mirrors if each.rstrip("/").endswith("/debian")), None)
        if mirror is None:
            raise ScratchError("the tests of the recipes need apt with a Debian mirror")
        with tempfile.TemporaryDirectory(prefix="pgdeadline-apt-") as name:
            state = Path(name)
            (state / "lists/partial").mkdir(parents=True)
            (state / "status").touch()
            (state / "sources.list").write_text(f"deb [signed-by={KEYRING}] {mirror} {suite} main")
            apt_get = [
                "apt-get",
                f"-oDir::State::Lists={state}/lists",
                f"-oDir::State::Status={state}/status",
                f"-oDir::Cache={state}",
                f"-oDir::Etc::SourceList={state}/sources.list",
                "-oDir::Etc::SourceParts=-",
                "-oDebug::NoLocking=1",
            ]
            run(*apt_get, "update")
            only_download = ("--yes", "--download-only", "--no-install-recommends")
            run(*apt_get, "install", *only_download, *packages)
            for archive in state.glob("archives/*.deb"):
                run("dpkg-deb", "--extract", archive, folder)

    return cached(f"{suite}-{packages[0]}", unpack)


def ruby():
    """The command that runs that release's Ruby, with its own loader, libraries and gems."""
    usr = debian(*RAILS) / "usr"
    [native] = usr.glob("lib/*-linux-gnu*")
    [loader] = native.glob("ld-linux*")
    code = ["lib/ruby/vendor_ruby", "lib/*/ruby/vendor_ruby/3*", "lib/ruby/3*", "lib/*/ruby/3*"]
    gems = ["share/rubygems-integration/*", "lib/*/rubygems-integration/*", "lib/ruby/gems/*"]

    def path(patterns):
        return ":".join(str(found) for pattern in patterns for found in usr.glob(pattern))

    variables = [f"RUBYLIB={path(code)}", f"GEM_PATH={path(gems)}"]
    return ["env", *variables, str(loader), "--library-path", str(native), str(usr / "bin/ruby")]


def go(*arguments, cwd=None):
    usr = debian(*PGX) / "usr"
    [root] = usr.glob("lib/go-1*")
    env = clean_env() | {
        "GOROOT": str(root),
        "GOPATH": str(usr / "share/gocode"),
        "GOCACHE": str(usr.parent / "build-cache"),
        "GO111MODULE": "off",
        "GOTOOLCHAIN": "local",
        "CGO_ENABLED": "0",
    }
    return run(root / "bin/go", *arguments, cwd=cwd, env=env)


if __name__ == "__main__":
    try:
        print(f"Rails {run(*ruby(), '-rrails/version', '-e', 'print Rails::VERSION::STRING')}")
        go("build", "github.com/jackc/pgx/v5/pgxpool")
        print(f"pgx 5 with {go('version').strip()}")
    except ScratchError as error:
        sys.exit(str(error))
