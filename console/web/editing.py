"""Form helpers, and optimistic locking: no form overwrites a change made after its page was rendered."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from django import forms
from django.db import transaction
from django.db.models import Model
from django.http import HttpRequest, QueryDict
from django.utils.html import format_html

from teams.keys import key_digest
from teams.refusals import Refused

SHOWN = "shown"
STALE = "stale"
F = TypeVar("F", bound=forms.Form)


class Shown:
    """Renders as a hidden input with digests of the saved values, so that a POST says which ones its page showed."""

    def __init__(self, saved: Mapping[str, object], request: HttpRequest) -> None:
        self._saved = {name: _digest(name, value) for name, value in saved.items()}
        self._sent = set(" ".join(request.POST.getlist(SHOWN, list(self._saved.values()))).split())

    def __str__(self) -> str:
        return format_html('<input type="hidden" name="{}" value="{}">', SHOWN, " ".join(self._saved.values()))

    def was(self, name: str, value: object) -> bool:
        return _digest(name, value) in self._sent

    def is_stale(self, name: str) -> bool:
        return name in self._saved and self._saved[name] not in self._sent


class EditForm(forms.Form):
    """Its template needs `{{ form.shown }}`. `cleaned_data` has only the fields that the person changed.

    A field that was also changed elsewhere gets an error with the newer value, and keeps what was typed. The page then
    shows both, so sending it again is a choice.
    """

    def __init__(self, request: HttpRequest, saved: Mapping[str, Any]) -> None:
        super().__init__(request.POST if request.method == "POST" else None, initial=dict(saved))
        self._saved = {name: self._text(name, value) for name, value in saved.items()}
        self.shown = Shown(self._saved, request)
        if self.is_bound:
            self.data = self._with_newer_values(request.POST)

    def _with_newer_values(self, typed: QueryDict) -> QueryDict:
        data = typed.copy()
        for name, text in self._saved.items():
            if self.shown.was(name, self._text(name, typed.get(name))):
                data[name] = text
        return data

    def clean(self) -> None:
        for name in self.fields:
            saved = self._saved[name]
            if self._text(name, self.cleaned_data.get(name, self.data.get(name))) == saved or self[name].data == saved:
                self.cleaned_data.pop(name, None)
            elif self.shown.is_stale(name):
                change = f"changed this to “{saved}”" if saved else "emptied this"
                self.add_error(name, stale_error(f"someone {change}"))

    def _text(self, name: str, value: object) -> str:
        """As the field shows it, whatever line ends a browser gives it."""
        prepared = self.fields[name].prepare_value(value)
        return "" if prepared is None else re.sub(r"\r\n?", "\n", str(prepared)).strip()


def stale_error(change: str) -> forms.ValidationError:
    message = f"Not saved: since you opened this page, {change}. Save again to replace that with yours."
    return forms.ValidationError(message, code=STALE)


def status_of(form: forms.BaseForm) -> int:
    return 409 if any(form.has_error(name, STALE) for name in form.errors) else 400 if form.errors else 200


@contextmanager
def locked(request: HttpRequest, *rows: Model) -> Iterator[None]:
    """On a POST, reads the rows again and holds them, so that no change comes between the check and the save."""
    with transaction.atomic():
        for row in rows if request.method == "POST" else ():
            row.refresh_from_db(from_queryset=type(row)._default_manager.select_for_update(no_key=True))
        yield


def _digest(name: str, value: object) -> str:
    return key_digest(f"{name}={value}")[:16]


def form_for(request: HttpRequest, form_class: type[F], **initial: Any) -> F:
    return form_class(request.POST if request.method == "POST" else None, initial=initial)


def add_refusal(form: forms.BaseForm, refusal: Refused) -> None:
    """Show an action's problems beside their fields."""
    for problem in refusal.problems:
        form.add_error(problem.field if problem.field in form.fields else None, problem.message)
