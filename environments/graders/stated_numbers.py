"""Which numbers a reply gives as its answer. The last one alone would pass "41 or 42", and √2 for 2."""

import re
from dataclasses import dataclass

from environments.graders.quantities import Quantity, plain_numbers, quantities_in
from environments.graders.stated import SENTENCE_END, Mark, Statement, given_answer

_CONTEXT = 40
_ASIDE = re.compile(r"(\d%?(?: [A-Za-z]{1,20})?)(?: \((?!or\b|maybe\b)[^()]{0,200}\)|, not \S{1,20})\W{0,4}$")
_REASON = re.compile(r"(?<!and)(?<!but)(?<!so)(?<!,),? (?:because|since|given that|assuming|if) [^,]*$")
_LIST_MARKER = re.compile(r"(?m)^[#* ]{0,8}(?:Step )?\d{1,2}[.):]\*{0,2} (?=\S)")
_BOLD = re.compile(r"\*\*([^*\n]{1,80})\*\*(?! ?[-+×*/=:])")
_GIVING_UP = re.compile(
    r"(?i)(?:n't|not) (?:know|sure|be determined)|\bno (?:solution|answer)|\bunknown\b"
    r"|(?:that|this|which)(?:'s| is) wrong"
)
_LEAD_IN = re.compile(
    r"(?i)(?:[\s:\"'(\[≈~→]|\(?[A-J][).] |\b(?:about|approximately|roughly|around|exactly|just|simply|equal to"
    r"|therefore|thus|then|still|indeed)\b,?|[a-z] ?=|约)*"
)
_IN_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
# "Answer: 16 eggs are laid a day, so..." only opens the working.
_SENTENCE_GOES_ON = re.compile(r"(?: (?!because|since|which|as\b)[^\W\d]+){3}")
_CALCULATION = re.compile(r"[^,.;]{0,12}?(?:[=≈→]|\bequals\b)|\)? ?[-+×÷*/^] ?[\d($]")

_OR = re.compile(
    r"[^\n.=]{0,12}(?:\b(?:or|ou|oder|или|maybe|possibly|perhaps|(?:could|might|may)(?: also)? be)\b|或者?|または)"
    r"(?: (?:about|approximately|maybe|possibly|perhaps)| \w ?=)?[\s(]*",
    re.IGNORECASE,
)
_LIST = re.compile(r" ?(?:[,;~到至]|,? ?and(?: \w ?=)?|to|, \w ?=)? ?")
_NEXT_LINE = re.compile(r" ?\n[-•]? *")
_LINE_START = re.compile(r"(?:^|\n)[-•]? *$")
_CHANGE = re.compile(r"(?i)\b(?:from|round\w*|simplif\w+|convert\w*) $")
# A smaller unit may follow these, as in "3 hours 30 minutes", and then neither number is the amount.
_LARGER_UNIT = re.compile(
    r"(?:year|month|week|day|hour|hr|minute|min|pound|lb)s?|feet|foot|ft|k[gm]|[hm$°]|[小時分元年月].?"
)
# "72 clips in 2 months" gives 72.
_CIRCUMSTANCE = re.compile(
    r"(?:\b(?:in|over|after|during|within|per|across|among|out of|every)"
    r"|(?<!enough )\bfor"
    r"|\b(?:on|from|of|with|at)(?= (?:the|all|those|these|his|her|their) ))"
    r"(?: (?:the|all|those|these|his|her|their|first|next|last|entire))* $"
)
# So does "It takes 72 minutes to fill 2 tanks".
_NEED = re.compile(r"\b(?:takes?|took|needs?|needed|requires?)(?: [a-z]+)? $")
_PURPOSE = re.compile(r"(?: (?!and |so |but )[a-z]+){0,6} to [a-z]+(?: the| all)* ")
# Without one of these, the numbers that follow a result only describe it: "= 8 rows of 5 stars".
_CONCLUDES = re.compile(
    r"[,;:→≈]|\b(?:so|thus|hence|therefore|then|which|is|are|or|but|\w+ing|answer|total)\b|[^\x00-\u024f]"
)

_OPERATOR = r"[-+×÷*/]"
_PART_BEFORE = re.compile(
    rf"(?:[\^√∛±∓≠≤≥_]|\\[A-Za-z]+|\b(?:sqrt|log|ln|sin|cos|tan|mod|root of|power of|plus|divided by|multiplied by)"
    r"|\b(?:half of|twice)|(?:answer is|:) (?:at least|at most|over|under|above|below)|(?:\\infty|∞),"
    rf"|(?:[\d)π%]|\b[A-Za-z]) ?{_OPERATOR}|[×÷]|\d times|分之|不是"
    r"|(?:\b(?:can)?not|n't|\bnever)(?: be| equal(?: to)?)?|\b(?:less|more|greater|fewer) than|!=) ?\(?$"
    r"|(?:[-A-Za-z)\]]\(|\d (?:choose|point) |\d[.:(']|[\w)]/|[-|]|[A-Za-z]-)$"
)
_PART_AFTER = re.compile(
    rf"\)?(?:[\^_(|]|[.:/']\d|\.\\|/(?![a-z]{{2}}|[hs]\b)| ?(?:[√∛±α-λν-ω]|\\[A-Za-z])"
    rf"| ?{_OPERATOR} ?(?:[\d($√\\α-ω]|[A-Za-z]\b(?! [a-z]))"
    r"| (?:squared|cubed|factorial|plus|minus|and a (?:half|third|quarter)|or (?:more|less|fewer|so))\b"
    r"| than [a-z]\b(?! [a-z])| (?:times|choose|mod|point) \d| to the power|, ?[-+]?(?:\\infty|∞)"
    r"| is(?: not|n't) (?:right|correct|possible|valid|the)| is (?:wrong|incorrect|impossible))"
)
# Of 2x or 3i, the letter is no unit.
_VARIABLE = re.compile(r"\d(?:[a-fi-jn-ru-z]|pi|xy|ab| (?:[inxyz]|pi|sqrt))(?:\^-?\d)?$")
# "x > 12", but not "-> 12" or "<12>".
_BOUND = re.compile(r"(?:^|[\s(]|(?<![</\w])(?:\d+|[a-z]))[<>]=? ?$")


@dataclass(frozen=True)
class NumberReader:
    """Reads `count` numbers, with those that are offered beside them, and gives the stretch of text that holds them."""

    count: int = 1
    decimal_mark: str = "point"
    # Which of "1/3 ≈ 0.33" is the answer.
    prefers_fraction: bool = False

    def read(self, reply: str, mark: Mark | None = None) -> str | None:
        return given_answer(reply, self.marked, self.unmarked, mark)

    def marked(self, statement: Statement) -> str | None:
        text = plain_numbers(statement.text)
        if (word := text.lower().removesuffix(".")) in _IN_WORDS:
            return str(_IN_WORDS.index(word))
        if statement.mark == "box":
            return self._boxed(text)
        if (
            statement.mark == "label"
            and len(_LIST_MARKER.findall(statement.rest)) > 1
            and _LIST_MARKER.match(statement.text)
        ):
            return None
        found = quantities_in(text, self.decimal_mark)
        if not found or not _LEAD_IN.fullmatch(text, 0, found[0].start):
            return None
        last = 0
        while last + 1 < len(found) and (last + 1 < self.count or _are_beside(text, found[last], found[last + 1])):
            last += 1
        end = found[last].end
        if _CALCULATION.match(text, end):
            return None if statement.mark == "label" else self.unmarked(SENTENCE_END.split(statement.text)[0])
        if statement.mark == "label" and _SENTENCE_GOES_ON.match(text, end):
            return None
        return _whole(text, found[0], found[last])

    def unmarked(self, reply: str) -> str | None:
        """The last sentence that has a number gives the answer."""
        if len(_LIST_MARKER.findall(reply)) > 1:
            reply = _LIST_MARKER.sub("", reply)
        text = plain_numbers(reply)
        if self.count == 1:
            text = _ASIDE.sub(r"\1", text)
        if not (found := quantities_in(text, self.decimal_mark)):
            return None
        if _GIVING_UP.search(text, found[-1].end):
            return ""
        start = max((end.end() for end in SENTENCE_END.finditer(text, 0, found[-1].start)), default=0)
        if self.count == 1:
            found = self._without_circumstances(text, start, found, reply)
        first = max(len(found) - self.count, 0)
        while first and _are_beside(text, found[first - 1], found[first]):
            first -= 1
        return _whole(text, found[first], found[-1])

    def _boxed(self, text: str) -> str:
        """All of a box is the answer, but for the working that leads up to an equals sign."""
        text = _ASIDE.sub(r"\1", text)
        found = self._without_rounding(text, quantities_in(text, self.decimal_mark))
        working = max(text.rfind(sign, 0, found[-1].start) for sign in "=≈") if found else -1
        if working >= 0 and not re.search(r"[,;] |\b(?:and|or)\b|,[a-z]", text[:working]):
            found = [each for each in found if each.start > working]
        return _whole(text, found[0], found[-1]) if found and text[found[-1].end :][:1] != "!" else ""

    def _without_circumstances(self, text: str, start: int, found: list[Quantity], reply: str) -> list[Quantity]:
        """Drops the numbers that follow the answer in its sentence, which begins at `start`."""
        own = [each for each in found if each.start >= start]
        bold = {plain_numbers(each).rstrip(".") for each in _BOLD.findall(reply.strip().rpartition("\n")[2])}
        stressed = [each for each in own if text[each.start :].startswith(tuple(filter(None, bold)))]
        if len(stressed) == 1 and not _CALCULATION.match(text, stressed[0].end):
            later = own[own.index(stressed[0]) + 1 :]
            if not (later and (_are_beside(text, stressed[0], later[0]) or "=" in text[stressed[0].end :])):
                return found[: len(found) - len(later)]
        results = [each for each in own if text.endswith(("=", "= "), 0, each.start)]
        if results and results[-1] != own[-1] and not _CONCLUDES.search(text, results[-1].end, own[-1].start):
            after = own[own.index(results[-1]) + 1]
            if not _are_beside(text, results[-1], after) and not _CALCULATION.match(text, results[-1].end):
                return [each for each in found if each.start < after.start]
        if reason := _REASON.search(text[own[0].end : own[-1].end]):
            found = [each for each in found if each.start < own[0].end + reason.start()]
        while len(found) > 1 and found[-2].start >= start and _is_circumstance(text, *found[-2:]):
            found = found[:-1]
        return self._without_rounding(text, found)

    def _without_rounding(self, text: str, found: list[Quantity]) -> list[Quantity]:
        if self.prefers_fraction and len(found) > 1:
            exact, rounded = found[-2:]
            is_close = exact.number and rounded.number and abs(rounded.number / exact.number - 1) < 0.05
            if exact.is_fraction and is_close and text[exact.end : rounded.start].strip() in ("=", "≈"):
                return found[:-1]
        return found


def _is_circumstance(text: str, one: Quantity, other: Quantity) -> bool:
    is_purpose = _NEED.search(_before(text, one.start)) and _PURPOSE.fullmatch(text, one.end, other.start)
    return bool(is_purpose or _CIRCUMSTANCE.search(_before(text, other.start)))


def _are_beside(text: str, one: Quantity, other: Quantity) -> bool:
    """Whether the two are alternatives, a range, a list or the parts of one amount."""
    between = text[one.end : other.start]
    if _OR.fullmatch(between):
        return True
    if _NEXT_LINE.fullmatch(between):
        return bool(_LINE_START.search(_before(text, one.start)))
    if not _LIST.fullmatch(between) or _CHANGE.search(_before(text, one.start)):
        return False
    if one.unit == other.unit or (one.scale and not one.unit):
        return True
    # None of these is a list: "step 2 gives 42", "in 2020, 42 people".
    is_compound = bool(other.unit and _LARGER_UNIT.fullmatch(one.unit or ""))
    return {"": not one.unit or is_compound, ",": not other.unit}.get(between.strip(), True)


def _whole(text: str, first: Quantity, last: Quantity) -> str:
    """Empty if the numbers are only part of a formula that was not worked out, of a bound or of a denial."""
    before, stretch = _before(text, first.start), text[first.start : last.end]
    is_bound = _BOUND.search(before) and text[last.end :][:1] != ">"
    is_part = _PART_BEFORE.search(before) or _PART_AFTER.match(text, last.end) or _VARIABLE.search(stretch)
    return "" if is_bound or is_part else stretch


def _before(text: str, start: int) -> str:
    return text[max(start - _CONTEXT, 0) : start]
