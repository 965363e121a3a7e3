import pytest

from pgdeadline.durations import parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("200ms", 0.2),
        ("1.5 s", 1.5),
        (" 2MIN\r\n", 120),
        ("2m", 120),
        ("250us", 0.00025),
        ("1H", 3600),
        ("1d", 86400),
        (".5s", 0.5),
        ("5.s", 5),
        ("+5s", 5),
        ("-3ms", -0.003),
        ("0ms", 0),
        ("5e-05s", 0.00005),
    ],
)
def test_durations_come_back_as_seconds(text, seconds):
    assert parse_duration(text) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("5000", "bare number; add a unit"),
        ("0", "bare number"),
        ("5 weeks", "unknown unit"),
        ("", "not a duration"),
        ("off", "not a duration"),
        ("infs", "not a duration"),
        ("nan ms", "not a duration"),
        ("1e999s", "not a duration"),
        ("9" * 400 + "s", "not a duration"),
        ("1,5s", "not a duration"),
        ("1m30s", "not a duration"),
        ("5\n\0\x1b\ud800s", "not a duration"),
    ],
)
def test_errors_are_one_short_printable_line(text, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        parse_duration(text)
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 200
