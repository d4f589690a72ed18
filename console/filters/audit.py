import json
import re

import django_filters
from django.db.models import Q, QuerySet

from teams.models import AuditEntry

# How the page words each action. A search finds these words too.
VERBS = {
    "run.launch": "launched",
    "run.resume": "resumed",
    "run.stop": "stopped",
    "run.release": "released",
    "run.store_files": "stored further files of",
    "run.discard_files": "discarded the unstored files of",
    "run.import": "imported",
    "run.delete": "deleted the run",
    "run.prune": "pruned",
    "run.raise_limits": "raised the limits of",
    "sweep.stop": "stopped the sweep",
    "recipe.save": "saved the recipe",
    "recipe.delete": "deleted the recipe",
    "recipe.archive": "archived the recipe",
    "task_set.create": "imported the task set",
    "task_set.delete": "deleted the task set",
    "grader_file.create": "uploaded the grader",
    "grader_file.delete": "deleted the grader",
    "upload.delete": "deleted the upload",
    "report.share": "shared the report of",
    "report.revoke": "revoked the link to the report of",
    "worker.drain": "drained the worker",
    "worker.undrain": "reopened the worker",
    "team.create": "created the team",
    "team.rename": "renamed the team",
    "budget.monthly": "changed the monthly budget of",
    "budget.default_limit": "changed the default spending limit of",
    "member.add": "added",
    "member.join": "joined as",
    "member.leave": "removed",
    "member.remove": "removed",
    "member.role": "changed the role of",
    "invitation.create": "created an invitation",
    "invitation.revoke": "revoked an invitation",
    "account.sign_in": "signed in",
    "account.sign_out": "signed out",
    "account.lock_out": "was locked out after too many wrong passwords",
    "password.set": "set the password of",
    "token.create": "created the token",
    "token.revoke": "revoked the token",
    "secret.create": "set the secret",
    "secret.replace": "replaced the secret",
    "secret.delete": "deleted the secret",
    "webhook.create": "added the webhook",
    "webhook.delete": "deleted the webhook",
}


class AuditFilter(django_filters.FilterSet):
    q = django_filters.CharFilter(method="search", max_length=200, label="Words of an entry, as its page shows it")
    action = django_filters.CharFilter(method="of_action", label="An action (run.stop) or its subject (run)")
    actor = django_filters.CharFilter(label="A username")

    class Meta:
        model = AuditEntry
        fields: list[str] = []

    def search(self, entries: QuerySet[AuditEntry], name: str, value: str) -> QuerySet[AuditEntry]:
        return entries.filter(*map(_showing, value.replace("·", " ").lower().split()))

    def of_action(self, entries: QuerySet[AuditEntry], name: str, value: str) -> QuerySet[AuditEntry]:
        return entries.filter(Q(action=value) | Q(action__startswith=f"{value}."))


def _showing(word: str) -> Q:
    actions = [action for action, verb in VERBS.items() if word in verb]
    found = Q(actor__icontains=word) | Q(action__icontains=word) | Q(action__in=actions) | Q(target__icontains=word)
    for text in _as_stored(word):
        found |= Q(detail__icontains=text)
    return found


def _as_stored(word: str) -> list[str]:
    """What the JSON of an entry's details may hold where the page shows this word."""
    texts = [json.dumps(word, ensure_ascii=False)[1:-1]]
    if word == "none":
        texts.append(": null")
    if re.fullmatch(r"\$?[0-9][0-9,]*(\.[0-9]+)?", word):
        amount = word.lstrip("$").replace(",", "")
        texts.append(f'"{amount}')
        if "." in amount:
            texts.append(f'"{amount.rstrip("0").rstrip(".")}"')
    return texts
