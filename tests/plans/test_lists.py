"""A clone shows a run's values as text, and that text must read back as the same values."""

from contextlib import suppress

import pytest
from django.forms import ValidationError
from hypothesis import given, settings
from hypothesis import strategies as st

from console.web.fields import ConfigField, VariablesField

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
names = st.from_regex(r"[A-Za-z_][A-Za-z0-9_]{0,8}", fullmatch=True)
texts = st.text(st.characters(codec="utf-8", exclude_characters="\0"))
values = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts


@seeded
@given(st.dictionaries(names, st.text(), max_size=4))
def test_variables_read_back(variables):
    field = VariablesField(required=False)
    assert field.clean(field.prepare_value(variables).replace("\n", "\r\n")) == variables


@seeded
@given(st.dictionaries(texts, values | st.lists(values, max_size=2), max_size=4))
def test_config_reads_back(config):
    field = ConfigField(required=False)
    assert field.clean(field.prepare_value(config)) == config


@seeded
@given(st.text("ab=:#'\"\\ {}[],.1\n", max_size=20))
def test_any_text_is_read_or_refused_with_a_sentence(text):
    for field in (VariablesField(required=False), ConfigField(required=False)):
        with suppress(ValidationError):
            assert isinstance(field.clean(text), dict)


@pytest.mark.parametrize(
    ("line", "value"),
    [("A=", ""), ("A = b c", "b c"), ("A=x=y", "x=y"), ("A='C:\\new'", "C:\\new"), ('A="b # c" # note', "b # c")],
)
def test_variables_as_people_write_them(line, value):
    assert VariablesField().clean(line) == {"A": value}
