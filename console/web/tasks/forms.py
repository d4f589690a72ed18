from typing import Any

from django import forms

from console.web.fields import CountField
from environments.splits import HELD_OUT_PERCENT
from environments.task_sets.choices import FORMS
from environments.task_sets.report import Report

# No column can have this name.
NONE = "-"
AUTOMATIC = ("", "Automatic")


class DatasetForm(forms.Form):
    dataset = forms.CharField(widget=forms.TextInput(attrs={"placeholder": "openai/gsm8k", "spellcheck": "false"}))
    config = forms.CharField(label="Configuration", required=False, help_text="Or the path of one data file.")
    test_split = forms.CharField(required=False, help_text="The one to hold out, of several.")
    revision = forms.CharField(required=False, help_text="A branch, tag or commit.")


def _select(label: str, help_text: str = "", choices: Any = ()) -> forms.CharField:
    """Any value is taken: which columns and sheets there are is known only once the file has been read."""
    widget = forms.Select(choices=[AUTOMATIC, *choices])
    return forms.CharField(label=label, required=False, strip=False, help_text=help_text, widget=widget)


def _columns(label: str) -> forms.CharField:
    return forms.CharField(label=label, required=False, help_text="Columns with commas between them, or - for none.")


class OptionsForm(forms.Form):
    sheet = _select("Sheet")
    prompt = _select("Prompt", "Text, or chat messages.")
    more = _select("Followed by", "A second column of the prompt.")
    last = _select("And then by")
    answer = _select("Answer")
    split = _select("Split column")
    split_by_content = forms.BooleanField(label="Ignore the given split", required=False)
    evaluation_only = forms.BooleanField(label="Evaluation only: hold out every task", required=False)
    skip_bad_rows = forms.BooleanField(label="Skip bad rows", required=False)
    skip_conflicts = forms.BooleanField(label="Skip conflicts: keep each prompt's first answer", required=False)
    text_only = forms.BooleanField(label="Text only: leave out images, sound and tools", required=False)
    held_out_percent = CountField(label="Held out, in percent", required=False, help_text="When content decides.")
    system = _select("System message")
    solution = _select("Solution", "A whole right reply, for a warm start.")
    answer_after = forms.CharField(
        label="The answer follows", required=False, help_text="A mark such as ####, or - for none."
    )
    answer_list = _select("Of a list of answers", choices=[("any", "Any one passes"), ("whole", "All must be given")])
    aliases = _columns("Other accepted answers")
    choices = _columns("Choices")
    distractors = _columns("Wrong choices")
    answer_form = _select(
        "The answer names its choice by", choices=[(key, text.capitalize()) for key, text in FORMS.items()]
    )
    decimal_mark = _select("Decimal mark", choices=[("point", "Point: 3.5"), ("comma", "Comma: 3,5")])
    header_row = CountField(required=False, help_text="0 when there is no header.")
    delimiter = _select("Delimiter", choices=[(",", "Comma"), (";", "Semicolon"), ("\t", "Tab"), ("|", "Bar")])
    encoding = forms.CharField(required=False, help_text="Such as cp1251 or shift_jis.")

    USUAL = (
        "sheet",
        "prompt",
        "more",
        "last",
        "answer",
        "split",
        "split_by_content",
        "evaluation_only",
        "skip_bad_rows",
    )
    LISTS = ("aliases", "choices", "distractors")

    def options(self) -> dict[str, Any]:
        """Of the fields that are valid, so that a preview outlasts a slip in one."""
        self.is_valid()
        given = {
            name: "" if value == NONE else value for name, value in self.cleaned_data.items() if value or value == 0
        }
        more = [given.pop(name, None) for name in ("more", "last")]
        if given.get("prompt"):
            given["prompt"] = [given["prompt"], *filter(None, more)]
        for name in filter(given.get, self.LISTS):
            given[name] = [column.strip() for column in given[name].split(",")]
        return given

    def offer(self, report: Report) -> None:
        """The file's columns and sheets as choices, and what Automatic came to."""
        columns, found = [(name, name) for name in report.columns], report.mapping
        for name in ("prompt", "answer", "split", "system", "solution"):
            guess = getattr(found, name)
            guess = " + ".join(guess) if isinstance(guess, list) else "none" if guess == "" else guess
            automatic = AUTOMATIC if self.data.get(name) or not guess else ("", f"Automatic: {guess}")
            self.fields[name].widget.choices = [automatic, *columns, *[(NONE, "None")] * (name != "prompt")]
        for name in ("more", "last"):
            self.fields[name].widget.choices = [("", "Nothing"), *columns]
        self.fields["sheet"].widget.choices = [AUTOMATIC, *((name, name) for name in report.sheets)]
        lists = {name: ", ".join(getattr(found, name) or []) for name in self.LISTS}
        for name, guess in {**lists, "answer_after": found.answer_after, "held_out_percent": HELD_OUT_PERCENT}.items():
            self.fields[name].widget.attrs["placeholder"] = guess or ""

    @property
    def unusual(self) -> list[forms.BoundField]:
        return [field for field in self if field.name not in self.USUAL]

    @property
    def is_unusual(self) -> bool:
        return any(field.data or field.errors for field in self.unusual)
