import json
import re

from environments.task_sets.table import Unreadable

_UTF8_LETTER = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|\xe2[\x80-\xbf]{2}")
# Western languages never put this many accented letters in a row. Cyrillic, Greek and CJK code pages do.
_ANOTHER_SCRIPT = re.compile(r"[\xc0-\xd6\xd8-\xf6\xf8-\xff]{4}|[\x80-\xff]{8}")
# Bytes that Windows-1252 lacks, and signs inside a word: these are letters in Central Europe or on an old Mac.
_ANOTHER_LATIN = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|\xb3[a-z]|[a-z][\xb9\xbf][a-z]|[a-z]\x8e")


def decoded(content: bytes, encoding: str | None, notes: list[str]) -> str:
    """Unicode in any form, or else what Excel saves in Western Europe and the Americas."""
    try:
        return content.decode(encoding or json.detect_encoding(content)).lstrip("\ufeff").rstrip("\x1a")
    except LookupError:
        raise Unreadable(f"{encoding} is not the name of an encoding.", "encoding") from None
    except UnicodeDecodeError as error:
        if encoding or error.encoding != "utf-8" or not _is_western(content):
            line = content.count(b"\n", 0, error.start) + 1
            advice = "Save the file as UTF-8, or name its encoding, such as cp1250, cp1251, mac_roman or shift_jis."
            raise Unreadable(
                f"Line {line:,} is not {(encoding or error.encoding).upper()} text. {advice}", "encoding"
            ) from None
    except UnicodeError:
        raise Unreadable(f"The file is not {encoding} text.", "encoding") from None
    notes.append("The text is not UTF-8, and was read as Windows-1252.")
    return decoded(content, "cp1252", notes)


def _is_western(content: bytes) -> bool:
    is_other = _UTF8_LETTER.search(content) or _ANOTHER_LATIN.search(content)
    return not (is_other or _ANOTHER_SCRIPT.search(content.decode("latin-1")))
