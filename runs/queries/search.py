"""Finds a phrase in a run's transcripts, in any language and whatever its case and spacing.

The embedded Postgres has no trigram extension, and an index that ingest had to keep would halve its speed. So the
reconciler gives each full block of attempts a Bloom filter of the byte sequences in their text. A search reads the
attempts that the filters cannot rule out, and those that have no filter yet. The filters change only its speed.
"""

import json
import re
import unicodedata
from collections import defaultdict
from functools import cache

import numpy as np
from django.db import connection
from django.db.models import BooleanField, F, Func, Q, QuerySet, Value
from django.db.models.fields.json import KT
from django.db.models.lookups import Regex

from runs.models import Attempt, Run
from runs.queries.results import AnyOf, trace_value

# A block's filter has one bit in each slot for each of its lanes. Stored filters depend on these and on `hashes_of`.
LANE, LANES, SLOT_BYTES = 64, 32, 4
BLOCK = LANE * LANES
# Besides the trace.
SEARCHED_COLUMNS = (F("task_id"), F("message"), KT("grading__task"), KT("grading__answer"))
_ALL_LANES = 2**LANES - 1
# Long sequences tell a rare phrase from its common words. Short ones are fewer, and so can afford two bits each.
_SEQUENCES = ((8, 0x9E3779B97F4A7C15), (4, 0xC2B2AE3D27D4EB4F), (4, 0xD6E8FEB86659FD93))
# With the no-break, thin and ideographic spaces, which models write and nobody types.
_SPACES = " \t\n\r\f\v\xa0\u2009\u202f\u3000"
PROBES_AT_ONCE, MOST_PROBES = 6, 48
# With no more lanes than this to read, all matches are found at once.
FEW_LANES = 128
# Only the slots that are asked for are read, since the column is stored without compression.
_PROBE = f"""
    SELECT number, (
        SELECT bit_and(('x' || encode(substr(slots, (hash * size >> 32)::int * {SLOT_BYTES} + 1, {SLOT_BYTES}), 'hex'))
            ::bit({LANES}))::bigint
        FROM unnest(%s::bigint[]) AS hash
    )
    FROM runs_searchblock WHERE run_id = %s AND size > 0 AND (%s OR number = ANY(%s::bigint[]))
"""
# Nobody said these: a chat's roles, the types of its parts, and the bytes of an image, which hold any short word.
_UNSAID = "^((system|developer|user|assistant|tool|function|text|image_url)$|data:[a-z]+/[-+.a-z0-9]+;base64,)"
# Only as Python writes it, since the filters have it so.
_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,14}|-?(0(?!\.0000)|[1-9][0-9]{0,6})\.[0-9]{0,7}[1-9]")


def fold(text: str) -> bytes:
    """A phrase, folded, is part of any folded text that `pattern_of` finds it in."""
    for space in _SPACES[1:]:
        text = text.replace(space, " ")
    data = np.frombuffer(text.casefold().encode(), np.uint8)
    is_space = data == ord(" ")
    return np.delete(data, np.flatnonzero(is_space[1:] & is_space[:-1])).tobytes()


def hashes_of(folded: bytes) -> np.ndarray:
    """Of 32 bits each."""
    windows = (np.ndarray(max(len(folded) - size + 1, 0), f"<u{size}", folded, strides=(1,)) for size, _ in _SEQUENCES)
    hashes = np.concatenate([each * np.uint64(factor) for each, (_, factor) in zip(windows, _SEQUENCES, strict=True)])
    hashes >>= np.uint64(32)
    return hashes.view(np.int64)


def pattern_of(phrase: str) -> str:
    """For Python and Postgres. The cases are spelled out, because a database's locale may know only those of ASCII."""
    cases = _cases()
    words = [
        "".join(f"[{same}]" if len(same := cases.get(each.casefold(), "")) > 1 else re.escape(each) for each in word)
        for word in re.split(f"[{_SPACES}]+", phrase)
    ]
    return f"[{_SPACES}]+".join(words)


@cache
def _cases() -> dict[str, str]:
    cases: dict[str, str] = defaultdict(str)
    for letter in map(chr, range(0x1F000)):
        if letter.lower() != letter.upper():
            cases[letter.casefold()] += letter
    return cases


def spellings_of(phrase: str) -> list[str]:
    """Accents may be separate characters, apostrophes curly, and a tool call's arguments JSON inside a string."""
    forms = [phrase, unicodedata.normalize("NFC", phrase), unicodedata.normalize("NFD", phrase)]
    forms += [phrase.replace("'", "’"), phrase.replace("’", "'")]
    return list(dict.fromkeys([*forms, *(json.dumps(phrase, ensure_ascii=only)[1:-1] for only in (True, False))]))


def matcher(phrase: str) -> re.Pattern[str]:
    return re.compile("|".join(map(pattern_of, spellings_of(phrase))))


class Search:
    def __init__(self, run: Run, phrase: str) -> None:
        self._phrase, self._spellings = phrase, spellings_of(phrase)
        self.matcher = matcher(phrase)
        self._run = run
        self._lanes = self._lanes_to_read()
        # Whether all matches are known. Otherwise a list reads on until its page is full.
        self.is_resolved = self._lanes is not None and len(self._lanes) <= FEW_LANES
        if self.is_resolved:
            seqs = [seq for lane in self._lanes or () for seq in range(lane * LANE + 1, (lane + 1) * LANE + 1)]
            read = run.attempts.filter(AnyOf(F("seq"), [seq for seq in seqs if seq <= run.last_seq]))
            self._found = list(read.filter(self._matches()).values_list("seq", flat=True))

    def within(self, attempts: QuerySet[Attempt]) -> QuerySet[Attempt]:
        if self.is_resolved:
            return attempts.filter(AnyOf(F("seq"), self._found))
        if self._lanes is not None:
            attempts = attempts.filter(AnyOf((F("seq") - 1) / LANE, self._lanes))
        return attempts.filter(self._matches())

    def _matches(self) -> Q:
        said = f"@ like_regex {json.dumps(self.matcher.pattern, ensure_ascii=False)}"
        test = f'{said} && (@ == $.output || !(@ like_regex "{_UNSAID}"))'
        if _NUMBER.fullmatch(self._phrase):
            test += f" || @ == {self._phrase}"
        template = "jsonb_path_exists(content - 'tools', %(expressions)s::jsonpath)"
        found = Func(Value(f"strict $.** ? ({test})"), template=template, output_field=BooleanField())
        columns = [Regex(column, self.matcher.pattern) for column in SEARCHED_COLUMNS]
        return Q(*columns, trace_value(found), _connector=Q.OR)

    def _lanes_to_read(self) -> list[int] | None:
        """None if the filters rule out too little to be worth naming the rest."""
        masks: dict[int, int] = {}
        for place, spelling in enumerate(self._spellings if self._run.last_seq >= BLOCK else ()):
            found = self._probe(spelling)
            masks = {number: mask | masks.get(number, _ALL_LANES if place else 0) for number, mask in found.items()}
        lanes = -(-self._run.last_seq // LANE)
        ruled_out = sum(LANES - mask.bit_count() for mask in masks.values())
        if lanes - ruled_out > max(FEW_LANES, ruled_out):
            return None
        blocks = ((number, masks.get(number, _ALL_LANES)) for number in range(-(-lanes // LANES)))
        return [number * LANES + lane for number, mask in blocks if mask for lane in range(LANES) if mask >> lane & 1]

    def _probe(self, spelling: str) -> dict[int, int]:
        """For each block that has a filter, a bit for each lane that may hold the phrase."""
        # Sorting mixes the parts of the phrase, and most blocks drop out after a few probes.
        hashes = np.unique(hashes_of(fold(spelling)))[:MOST_PROBES].tolist()
        masks: dict[int, int] = {}
        with connection.cursor() as cursor:
            for first in range(0, len(hashes), PROBES_AT_ONCE):
                left = [number for number, mask in masks.items() if mask]
                if first and not left:
                    break
                cursor.execute(_PROBE, [hashes[first : first + PROBES_AT_ONCE], self._run.id, not first, left])
                masks |= {number: mask & masks.get(number, _ALL_LANES) for number, mask in cursor.fetchall()}
        return masks
