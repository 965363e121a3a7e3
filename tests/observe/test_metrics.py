from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from pgdeadline.observe.metrics import build_registry
from pgdeadline.session.tally import OK, TIMEOUT, Tally


def test_statements_and_durations_are_read_at_scrape_time():
    tally = Tally()
    value = build_registry(tally).get_sample_value
    for outcome, elapsed in [(OK, 0.001), (OK, 0.2), (TIMEOUT, 1000)]:
        tally.series("shop", "cart").record(outcome, elapsed)
    labels = {"tenant": "shop", "route": "cart"}

    outcomes = {"ok": 2, "timeout": 1, "shed": 0}
    for outcome, count in outcomes.items():
        assert value("pgdeadline_statements_total", {**labels, "outcome": outcome}) == count
    name = "pgdeadline_statement_duration_seconds"
    for bound, count in {"0.0005": 0, "0.001": 1, "0.25": 2, "300.0": 2, "+Inf": 3}.items():
        assert value(f"{name}_bucket", {**labels, "le": bound}) == count
    assert value(f"{name}_count", labels) == 3
    assert value(f"{name}_sum", labels) == 0.001 + 0.2 + 1000


def test_every_count_of_the_tally_is_exported():
    tally = Tally()
    registry = build_registry(tally)
    fields = [field for field in dir(tally) if getattr(tally, field) == 0]
    assert fields
    for count, field in enumerate(fields, 1):
        setattr(tally, field, count)
        assert registry.get_sample_value(f"pgdeadline_{field}_total") == count, field


def test_a_route_stays_a_label_whatever_it_holds():
    tally = Tally()
    route = 'é"} 1\nforged{a="\\'
    tally.series("default", route).record(OK, 0)
    tally.series("default", "\udc80").record(OK, 0)
    families = text_string_to_metric_families(generate_latest(build_registry(tally)).decode())
    samples = [sample for family in families for sample in family.samples]
    assert {sample.labels.get("route") for sample in samples} == {route, "\\udc80", None}
