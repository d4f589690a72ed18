from django import forms
from django.http import HttpRequest

from console.web.editing import EditForm
from console.web.fields import DurationField, MoneyField
from console.web.plans.lists import ListField


class DescriptionForm(EditForm):
    name = forms.CharField()
    tags = ListField(required=False, help_text="Separated by commas. The runs list filters by them.")
    notes = forms.CharField(required=False, widget=forms.Textarea(attrs={"rows": 8}))


class LimitsForm(forms.Form):
    spending_limit = MoneyField(help_text="In US dollars. The run's last process is gone before this is passed.")
    time_limit = DurationField(required=False, help_text="Such as 45m or 1h 30m.")


class RaiseLimitsForm(EditForm, LimitsForm):
    pass


def posted_key(request: HttpRequest) -> str:
    """It is drawn with a `LimitsForm`, so that sending the form twice starts one run."""
    return request.POST.get("key", "").replace("\0", "")
