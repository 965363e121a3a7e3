"""Measures new routes against 2,000 globs of several shapes: python -m tests.policy.routes"""

import gc
import sys
import time
from random import Random

from pgdeadline.policy.policies import Policies
from pgdeadline.policy.reading import read_tenant

GLOBS = 2000
dice = Random(1)


def letters(count):
    return "".join(dice.choices("abcdefghijklmnopqrstuvwxyz", k=count))


SHAPES = {
    "prefix": lambda n: f"/api/v{n}/*",
    "infix": lambda n: f"*/item{n}/*",
    "classes": lambda n: "*" + "".join(f"[{digit}_]" for digit in f"{n:04}") + "*",
    "stars": lambda n: "*" + "*".join(f"aaaa{n:04}"),
    "full file, text": lambda _: f"*{letters(112)}*",
    "full file, stars": lambda n: "*" + "*".join(f"{letters(53)}{n:04}"),
    "full file, ?": lambda n: "*" + "?" * 104 + "?".join(f"{n:04}") + "*",
}


def measure(shape, length, routes):
    text = "".join(f'[routes."{SHAPES[shape](n)}"]\n' for n in range(GLOBS))
    began = time.thread_time()
    tenant = read_tenant("shop", text.encode(), "shop.toml")
    policies, spans, loading = Policies([tenant]), [], time.thread_time() - began
    gc.freeze()
    for _ in range(routes):
        route = "/api/" + letters(length - 5)
        began = time.thread_time()
        policies.rule(tenant, route)
        spans.append((time.thread_time() - began) * 1000)
    first, (median, p99) = spans[0], (sorted(spans)[routes * at // 100] for at in (50, 99))
    print(
        f"{shape:17} {length:3} characters: load {loading:.2f} s, first {first:.2f} ms, "
        f"median {median:.3f} ms, p99 {p99:.3f} ms"
    )


if __name__ == "__main__":
    for shape in SHAPES:
        for length in (30, 200):
            measure(shape, length, int(sys.argv[1]) if sys.argv[1:] else 3000)
