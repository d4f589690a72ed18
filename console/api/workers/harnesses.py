from typing import Any

from rest_framework import serializers

from console.api.base import ListView
from recipes.queries.harnesses import known_harnesses


class HarnessCheckSerializer(serializers.Serializer):
    passed = serializers.BooleanField()
    detail = serializers.CharField()
    checked_at = serializers.DateTimeField()


class InstallationSerializer(serializers.Serializer):
    worker = serializers.UUIDField(source="worker.id")
    worker_name = serializers.CharField(source="worker.name")
    online = serializers.BooleanField(source="worker.online")
    version = serializers.CharField(source="offer.version")
    runtime = serializers.CharField(source="offer.runtime", help_text="Its own Node or Python.")
    qualified = serializers.ListField(child=serializers.CharField(), help_text="The sandboxes in which it can be used.")
    checks = serializers.DictField(source="offer.checks", child=HarnessCheckSerializer(), help_text="By sandbox.")


class HarnessSerializer(serializers.Serializer):
    name = serializers.CharField(source="about.name")
    title = serializers.CharField(source="about.title")
    note = serializers.CharField(source="about.note")
    api = serializers.CharField(source="about.api", help_text="chat, responses, messages or gemini.")
    package = serializers.CharField(source="about.package")
    version = serializers.CharField(source="about.version")
    prompt_tokens = serializers.IntegerField(source="about.prompt_tokens", allow_null=True)
    shipped = serializers.BooleanField()
    installations = InstallationSerializer(many=True)


class Harnesses(ListView):
    """The agent programs that Heldout knows, and the workers on which each is installed and qualified."""

    serializer_class = HarnessSerializer
    filter_backends = ()

    def get_queryset(self) -> Any:
        return known_harnesses()
