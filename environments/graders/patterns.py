"""Regular expressions from users and from strangers' manifests. RE2 takes time in proportion to the text."""

from functools import lru_cache
from typing import Annotated, Any

from pydantic import AfterValidator, Field

MAX_PATTERN_CHARACTERS = 2000
# The time for each character of text is at worst proportional to this.
MAX_INSTRUCTIONS = 5000
MAX_GROUPS = 20


@lru_cache(maxsize=64)
def compiled(pattern: str, ignore_case: bool = False) -> Any:
    """A dot also matches a line break. Raises ValueError with the end of a sentence about the pattern."""
    import re2

    options = re2.Options()
    options.log_errors, options.dot_nl, options.case_sensitive = False, True, not ignore_case
    try:
        expression = re2.compile(pattern, options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error.args[0]
        raise ValueError(f"is not an RE2 pattern ({cause}); RE2 has no lookaround and no back-references") from None
    if expression.programsize > MAX_INSTRUCTIONS:
        raise ValueError("is too large a pattern; use smaller repeat counts")
    if expression.groups > MAX_GROUPS:
        raise ValueError(f"has more than {MAX_GROUPS} groups; write those that are not needed as (?:...)")
    return expression


def first_match(pattern: str, text: str, ignore_case: bool = False) -> str | None:
    """The first group, or the whole match if the pattern has no group. A leading `.*` makes it the last match."""
    expression = compiled(pattern, ignore_case)
    found = expression.search(text)
    return None if found is None else found.group(1 if expression.groups else 0)


def _valid(pattern: str) -> str:
    compiled(pattern)
    return pattern


Pattern = Annotated[str, Field(min_length=1, max_length=MAX_PATTERN_CHARACTERS), AfterValidator(_valid)]
