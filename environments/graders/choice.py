"""Reads which lettered choice a reply picks. One that names several has picked none."""

import re
from functools import partial

from environments.graders.markup import without_emphasis, without_latex
from environments.graders.stated import SENTENCE_END, Mark, Statement, given_answer

_LOOK_AHEAD = 400
_OPTION = r"(?:(?i:option|choice|letter|answer|la opción|opción|la|l'option|die option|вариант) |选项)"
_OPEN = r"[\s:(\[\"'「【]{0,6}"
# A letter that stands alone: not in a word, an abbreviation, a formula, or a unit such as °C.
_APART = r"(?![A-Za-zÀ-ž\d_^(+=<>×/]|['.-][A-Za-z]| ?[=+×<>≈] )"
_CAPITAL = rf"(?<![A-Za-zÀ-ž\d_^°'\\/-])(?<!\d )(?<!° )([A-Z]){_APART}"
# "A" and "I" are also words, and these would not follow the words.
_GOES_ON = r"(?! (?!because|since|as\b|is\b|or\b|and\b|porque|car\b|parce|weil|denn|perché|pois)[a-z])"

_OPENING = re.compile(
    rf"{_OPEN}(?:(?:therefore|thus|then|clearly|(?:most )?likely|probably|definitely|indeed|still),? )?"
    rf"{_OPTION}?{_OPEN}(?:([A-Z]){_APART}|([a-z])(?=[)\]\"]|[.,]?$|[.,] | because| since))"
)
_ALSO = re.compile(
    rf"[)\]\"]? ?(?:[,;|/&和与]|,? ?(?:and|y|et|und|и)\b)? ?{_OPTION}?\(?([A-Z]|[a-z](?=\W*$)){_APART}"
    r"(?!\)? (?!and\b|or\b|are\b|both\b)[a-z])"
)
# Choices that are written out one after another, on one line or on several.
_NEXT_CHOICE = re.compile(
    r"[).:] [^\n]*\n\(?([A-Z])[).:] |\) [^\n.,()]{1,80} and \(?([A-Z])\) |\W?\n([A-Z])\W?(?:\n|$)"
)
_HEDGE = re.compile(
    r"(?:\b(?i:or|ou|oder|o|или|maybe|possibly|perhaps|(?:could|might|may)(?: also)? be) |或者?|または)"
    rf"{_OPTION}?\(?([A-Z]){_APART}(?:(?<![AI])|{_GOES_ON})"
)
_DENIED = re.compile(
    r"(?:\b(?i:(?:can)?not|neither|eliminat\w+|exclud\w+|rul\w+ out|reject\w*|rather than|nicht"
    r"|consider|look at|check|examine|evaluate|analy[sz]e)|n't|不[是选]|排除)(?: be)? ?"
    rf"{_OPTION}?\(?[A-Z]\b\)?(?:(?:,| n?or| and) \(?[A-Z]\b\)?)*"
    r"|\(?\b[A-Z]\)? is(?: wrong| incorrect| false|(?: not|n't) (?:correct|right|true|the))"
)
_NAMED = re.compile(
    r"\b(?i:vitamin|hepatitis|type|group|class|plan|point|figure|statement|company|country|grade) [A-Z]\b"
    r"(?:,? (?:or|and) [A-Z]\b)*"
)
# Before more than one sentence, "(a)" is as likely to begin the first part of a question.
_SMALL = re.compile(r"^\W{0,8}[a-z]\W{0,8}$|^\(?[a-z]\)(?!.*(?:\. |\n|\b[a-z]\)))")
_ITEM = re.compile(r"(?:^|(?<=\s))(?:- )?\(?([A-Z])[).:](?=\s|$)")
_AFFIRMED = re.compile(
    rf"{_CAPITAL}\)?(?: (?:is|would be|seems) (?:correct|right|the (?:only )?(?:correct|right|best|answer|most))"
    r"|项?(?:是正确|正确))"
    rf"|\b(?:choose|pick|select|go with|going with|corresponds to|matches) {_OPTION}?\(?([A-Z]){_APART}"
    rf"(?:(?<![AI])|{_GOES_ON})"
)
# The letter closes the sentence, after a word that can introduce a choice.
_CLOSING = re.compile(
    r"(?:^|[,:→-] ?|[^\x00-\u024f] ?"
    r"|(?:\b(?i:is|be|so|thus|hence|therefore|say|leaves|es|est|ist|é|also|donc)|'s) |(?=[(\[])"
    rf"|{_OPTION})[(\[]?{_CAPITAL}(?:[^\w]|です|입니다|项)*$"
)
# The last line writes out one choice, as the end of a sentence.
_WRITTEN_OUT = re.compile(r"\b(?:is|be):?\s+\(?([A-Z])(?:\)|(?<=\s[A-Z])\.) (?:(?!\. |\b[A-Z][).] )[^\n?])*$")


def choice_in(text: str, letters: str, mark: Mark | None = None) -> str | None:
    return given_answer(text, partial(_marked, letters=letters), partial(_unmarked, letters=letters), mark)


def _plain(text: str) -> str:
    return without_latex(without_emphasis(text)).strip()


def _marked(statement: Statement, letters: str) -> str | None:
    text = _plain(statement.text)
    if not (opening := _OPENING.match(text)):
        return None
    letter, rest = opening[1] or opening[2].upper(), text[opening.end() :]
    # In the middle of a sentence, the article would have no capital.
    may_be_a_word = opening[1] == "I" or (opening[1] == "A" and statement.mark != "phrase")
    if may_be_a_word and not re.match(rf"{_GOES_ON}(?! [A-Z\d])", rest):
        return None
    if statement.mark == "box" and not re.match(r"$|[).:,\]]| [-(a-z]", rest):
        return None
    rest = _NAMED.sub("…", _DENIED.sub("…", rest))
    lines = _DENIED.sub("…", _plain(statement.rest[:_LOOK_AHEAD]))
    beside = [_ALSO.match(rest), _NEXT_CHOICE.match(lines, opening.end())]
    others = {each.upper() for found in beside if found for each in found.groups("")}
    return _only({letter, *others, *_HEDGE.findall(rest)}, letters) if letter in letters else ""


def _unmarked(reply: str, letters: str) -> str | None:
    text = _SMALL.sub(lambda found: found[0].upper(), _plain(reply))
    text = _NAMED.sub("…", _DENIED.sub("…", text))
    sentences = [each for each in SENTENCE_END.split(text) if re.search(r"\w", each)] or [""]
    last = sentences[-1]
    items = set(_ITEM.findall(text))
    if closing := _CLOSING.search(last):
        # "A or B" and "from A to B" end in a letter too. "A is too small, so B" has one more, and concludes.
        concluded = re.split(r"\b(?i:so|thus|hence|therefore|but)\b", last)[-1]
        named = {closing[1], *re.findall(_CAPITAL + rf"(?:(?<![AI])|{_GOES_ON})", concluded)}
        if len(sentences) > 1 and (listed := re.fullmatch(r"(?:- )?\(?([A-Z])[).:]?", sentences[-2].strip())):
            named |= {listed[1], *items}
    elif affirmed := {one or other for one, other in _AFFIRMED.findall(text)}:
        named = affirmed
    elif written_out := _WRITTEN_OUT.search(text[-_LOOK_AHEAD:]):
        named = {written_out[1]}
    elif opening := re.match(
        rf"{_OPTION}?\(?([A-Z])(?!\)? is (?!correct|right))(?:[).:,]\s|\)|\n| - | \(| because| since)", text
    ):
        named = {opening[1], *items}
    else:
        return None
    return _only(named | set(_HEDGE.findall(last)), letters)


def _only(named: set[str], letters: str) -> str:
    named &= set(letters)
    return named.pop() if len(named) == 1 else ""
