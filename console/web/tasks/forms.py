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


class OptionsForm(forms.Form):
    sheet = _select("Sheet")
    prompt = _select("Prompt", "Text, or chat messages.")
    more = _select("Followed by", "A second column of the prompt.")
    answer = _select("Answer")
    split = _select("Split column")
    split_by_content = forms.BooleanField(label="Ignore the given split", required=False)
    evaluation_only = forms.BooleanField(label="Evaluation only: hold out every task", required=False)
    skip_bad_rows = forms.BooleanField(label="Skip bad rows", required=False)
    held_out_percent = CountField(label="Held out, in percent", required=False, help_text="When content decides.")
    system = _select("System message")
    solution = _select("Solution", "A whole right reply, for a warm start.")
    answer_after = forms.CharField(
        label="The answer follows", required=False, help_text="A mark such as ####, or - for none."
    )
    choices = forms.CharField(required=False, help_text="Columns with commas between them, or - for none.")
    answer_form = _select(
        "The answer names its choice by", choices=[(key, text.capitalize()) for key, text in FORMS.items()]
    )
    decimal_mark = _select("Decimal mark", choices=[("point", "Point: 3.5"), ("comma", "Comma: 3,5")])
    header_row = CountField(required=False, help_text="0 when there is no header.")
    delimiter = _select("Delimiter", choices=[(",", "Comma"), (";", "Semicolon"), ("\t", "Tab"), ("|", "Bar")])
    encoding = forms.CharField(required=False, help_text="Such as cp1251 or shift_jis.")

    USUAL = ("sheet", "prompt", "more", "answer", "split", "split_by_content", "evaluation_only", "skip_bad_rows")

    def options(self) -> dict[str, Any]:
        """Of the fields that are valid, so that a preview outlasts a slip in one."""
        self.is_valid()
        given = {
            name: "" if value == NONE else value for name, value in self.cleaned_data.items() if value or value == 0
        }
        if (more := given.pop("more", None)) and given.get("prompt"):
            given["prompt"] = [given["prompt"], more]
        if given.get("choices"):
            given["choices"] = [name.strip() for name in given["choices"].split(",")]
        return given

    def offer(self, report: Report) -> None:
        """The file's columns and sheets as choices, and what Automatic came to."""
        columns, found = [(name, name) for name in report.columns], report.mapping
        for name in ("prompt", "answer", "split", "system", "solution"):
            guess = getattr(found, name)
            guess = " + ".join(guess) if isinstance(guess, list) else "none" if guess == "" else guess
            automatic = AUTOMATIC if self.data.get(name) or not guess else ("", f"Automatic: {guess}")
            self.fields[name].widget.choices = [automatic, *columns, *[(NONE, "None")] * (name != "prompt")]
        self.fields["more"].widget.choices = [("", "Nothing"), *columns]
        self.fields["sheet"].widget.choices = [AUTOMATIC, *((name, name) for name in report.sheets)]
        guesses = {"answer_after": found.answer_after, "choices": ", ".join(found.choices or [])}
        for name, guess in (guesses | {"held_out_percent": HELD_OUT_PERCENT}).items():
            self.fields[name].widget.attrs["placeholder"] = guess or ""

    @property
    def unusual(self) -> list[forms.BoundField]:
        return [field for field in self if field.name not in self.USUAL]

    @property
    def is_unusual(self) -> bool:
        return any(field.data or field.errors for field in self.unusual)
