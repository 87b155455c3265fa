import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwatch.model.time import DAY, MINUTE, SECOND, parse_duration


@given(st.integers(0, 999), st.integers(0, 999), st.integers(0, 999))
def test_parts_of_a_duration_add_up(days, minutes, millis):
    assert parse_duration(f"{days}d {minutes}m{millis}ms") == days * DAY + minutes * MINUTE + millis


def test_a_duration_may_be_a_fraction():
    assert parse_duration("1.5m") == 90 * SECOND


@pytest.mark.parametrize("text", ["", "30", "-5m", "1 month", "m", "1e3s"])
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match="not a duration"):
        parse_duration(text)
