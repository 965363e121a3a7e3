"""SQL as an ORM writes it, with tags as our helpers write them, in pgbench scripts."""

from tests.bench.workloads import Pgbench

ORDERS = 100_000
DISTINCT = 2000
TAGS = "/*deadline=':own',route='bench',request_id='req-:request'*/ "
_COLUMNS = (
    "id customer_id created_at updated_at status currency subtotal tax_total shipping_total"
    " grand_total shipping_method tracking_number coupon_code is_gift customer_note"
    " billing_address_id shipping_address_id"
)
SELECT = (
    "SELECT "
    + "".join(f'"shop_order"."{name}", ' for name in _COLUMNS.split())
    + """COALESCE("shop_order"."paid_at", "shop_order"."created_at") AS "settled{variant}" """
    + """FROM "shop_order" WHERE ("shop_order"."id" = :id AND "shop_order"."status" = 'paid' """
    + """AND UPPER("shop_order"."currency") = 'EUR') LIMIT 21"""
)
UPDATE = (
    'UPDATE "shop_order" SET "updated_at" = NOW(), "customer_note" = \'Leave it at the door\''
    ' WHERE "shop_order"."id" = :id'
)
# In microseconds, so that each statement of up to 8 clients has its own, and seconds apart.
NEXT_REQUEST = r"""\set deadline :deadline + 8
\set own :deadline + :client_id + 1000000 * random(0, 9)
\set request random(1000000000000000, 9000000000000000)
"""


def create_orders(postgres):
    postgres.sql(
        """CREATE TABLE shop_order (
            id bigint PRIMARY KEY, customer_id bigint, created_at timestamptz DEFAULT now(),
            updated_at timestamptz DEFAULT now(), paid_at timestamptz, status text DEFAULT 'paid',
            currency text DEFAULT 'eur', subtotal numeric DEFAULT 80, tax_total numeric DEFAULT 16,
            shipping_total numeric DEFAULT 4.9, grand_total numeric DEFAULT 100.9,
            shipping_method text DEFAULT 'standard', tracking_number text, coupon_code text,
            is_gift boolean DEFAULT false, customer_note text DEFAULT '',
            billing_address_id bigint DEFAULT 1, shipping_address_id bigint DEFAULT 1
        ) WITH (fillfactor = 80)"""
    )
    postgres.sql(
        "INSERT INTO shop_order (id, customer_id, tracking_number)"
        f" SELECT id, id % 5000, md5(id::text) FROM generate_series(1, {ORDERS}) id"
    )
    postgres.sql("VACUUM ANALYZE shop_order")


def select(mode="simple", tagged=False, distinct=False):
    """With `distinct`, a column's name makes each one of 2,000 different queries."""
    pick = f"\\set variant random(1, {DISTINCT})\n" if distinct else ""
    return _script(pick, [SELECT.format(variant="_:variant" if distinct else "")], mode, tagged)


def transaction(mode="simple", tagged=False):
    read = SELECT.format(variant="")
    return _script("", ["BEGIN", read, UPDATE, read, "COMMIT"], mode, tagged)


def _script(variables, statements, mode, tagged):
    """The hooks of ORMs do not see BEGIN and COMMIT, so those have no tags."""
    lines = [
        f"{TAGS if tagged and each not in ('BEGIN', 'COMMIT') else ''}{each};\n"
        for each in statements
    ]
    head = f"\\set id random(1, {ORDERS})\n{variables}{NEXT_REQUEST if tagged else ''}"
    return Pgbench(head + "".join(lines), mode, route="bench" if tagged else "pgbench")
