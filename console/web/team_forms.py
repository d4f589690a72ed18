"""The forms of the account and team pages."""

from collections.abc import Callable
from typing import Any, TypeVar

from django import forms
from django.contrib.auth.forms import AuthenticationForm
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from console.web.editing import EditForm, add_refusal, status_of
from console.web.fields import CountField, MoneyField
from runs.models.webhook import Shape, Topic
from teams.actions import credentials
from teams.actions.members import DEFAULT_DAYS, MAX_DAYS
from teams.models import Role
from teams.refusals import Forbidden, Refused

T = TypeVar("T")
NEVER = "never"
_AS_TYPED = {"autocomplete": "off", "autocapitalize": "off", "spellcheck": "false"}


def submit(form: forms.Form, action: Callable[..., T]) -> T | None:
    """The action's result for the form's values, or None, with the reasons on the form if it was sent."""
    if not form.is_valid():
        return None
    try:
        return action(**form.cleaned_data)
    except Forbidden:
        raise
    except Refused as refusal:
        add_refusal(form, refusal)
        return None


def render_form(request: HttpRequest, template: str, form: forms.Form, **context: Any) -> HttpResponse:
    return render(request, f"teams/{template}.html", {"form": form, **context}, status=status_of(form))


def _password(label: str, purpose: str = "new-password", help_text: str = "") -> forms.CharField:
    widget = forms.PasswordInput({"autocomplete": purpose})
    return forms.CharField(label=label, strip=False, widget=widget, help_text=help_text)


class SignInForm(AuthenticationForm):
    error_messages = {
        **AuthenticationForm.error_messages,
        "invalid_login": "That username and password do not match. Both are case-sensitive.",
    }


class SetPasswordForm(forms.Form):
    new_password = _password("New password", help_text="At least 10 characters, and not a common password.")
    repeat_password = _password("Repeat the password")

    def clean(self) -> None:
        repeated = self.cleaned_data.pop("repeat_password", None)
        if repeated and repeated != self.cleaned_data.get("new_password", repeated):
            self.add_error("repeat_password", "The two passwords differ.")


class ChangePasswordForm(SetPasswordForm):
    current_password = _password("Current password", "current-password")
    field_order = ["current_password"]


class SignUpForm(SetPasswordForm):
    username = forms.CharField(widget=forms.TextInput({**_AS_TYPED, "autocomplete": "username", "autofocus": True}))
    field_order = ["username"]


class NameForm(forms.Form):
    name = forms.CharField(widget=forms.TextInput({"autocomplete": "off"}))


class TokenForm(NameForm):
    days = forms.ChoiceField(
        label="Expires",
        choices=[*((days, f"In {days} days") for days in (7, 30, credentials.DEFAULT_DAYS, 365)), (NEVER, "Never")],
        initial=credentials.DEFAULT_DAYS,
        required=False,
        help_text="A run that is still reporting with it can finish.",
    )

    def clean_days(self) -> int | None:
        days = self.cleaned_data["days"] or credentials.DEFAULT_DAYS
        return None if days == NEVER else int(days)


class TeamForm(EditForm):
    monthly_budget = MoneyField(
        required=False,
        help_text="US dollars in a calendar month (UTC). A launch reserves its spending limit, and is refused if "
        "that does not fit. Leave it empty for no budget.",
    )
    default_spending_limit = MoneyField(
        required=False, help_text="Used by a launch that names no limit. If it is empty, every launch must name one."
    )
    name = forms.CharField(label="Team name")


class RoleForm(EditForm):
    role = forms.TypedChoiceField(choices=Role.choices, coerce=Role)


class InvitationForm(forms.Form):
    role = forms.TypedChoiceField(choices=Role.choices, coerce=Role, initial=Role.MEMBER)
    note = forms.CharField(required=False, help_text="Who it is for. Only the team sees this.")
    days = CountField(label="Days until it expires", initial=DEFAULT_DAYS, help_text=f"Up to {MAX_DAYS}.")


class SecretForm(forms.Form):
    name = forms.CharField(
        widget=forms.TextInput({**_AS_TYPED, "class": "mono", "placeholder": "HF_TOKEN"}),
        help_text="The environment variable. A name in use gets the new value.",
    )
    value = forms.CharField(
        strip=False,
        widget=forms.Textarea({**_AS_TYPED, "class": "mono", "rows": 3}),
        help_text="Nobody can read it back.",
    )

    def clean_value(self) -> str:
        """A pasted token loses the space around it. A key of several lines keeps its last newline, which ssh needs."""
        value: str = self.cleaned_data["value"].replace("\r\n", "\n")
        return value if "\n" in value.strip() else value.strip()


class EndpointForm(forms.Form):
    name = forms.CharField(widget=forms.TextInput(_AS_TYPED), help_text="As a model, it is written endpoint:NAME.")
    url = forms.CharField(label="URL", widget=forms.TextInput({**_AS_TYPED, "placeholder": "https://host/v1"}))
    model = forms.CharField(widget=forms.TextInput(_AS_TYPED), help_text="As the server names it.")
    secret = forms.CharField(
        label="API key",
        required=False,
        widget=forms.PasswordInput({"autocomplete": "new-password"}),
        help_text="No job receives it. The name of a secret works too, but any member's code can read a secret.",
    )
    input_price = MoneyField(help_text="US dollars for a million prompt tokens.")
    output_price = MoneyField(help_text="US dollars for a million completion tokens.")


class WebhookForm(forms.Form):
    url = forms.CharField(label="URL", widget=forms.TextInput({**_AS_TYPED, "inputmode": "url"}))
    name = forms.CharField(required=False)
    shape = forms.ChoiceField(choices=Shape.choices)
    topics = forms.MultipleChoiceField(
        label="Send when", choices=Topic.choices, initial=Topic.values, widget=forms.CheckboxSelectMultiple
    )
