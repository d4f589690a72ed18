from typing import Any

from django import forms
from pydantic import BaseModel

from console.web.building.widgets import ProseField, fields_of, one_of
from console.web.plans.launch_form import text_field
from console.web.plans.lists import ConfigField, code_box
from environments.graders.spec import AnswerPlace
from environments.harnesses.plan import HarnessPlan, Limits
from recipes.definition import Prompt, RecipeRuntime, Size, Trainer
from recipes.warm_start import WarmStart

# By the prefix of their fields' names.
TABLES: dict[str, type[BaseModel]] = {
    "grader__answer__": AnswerPlace,
    "prompt__": Prompt,
    "trainer__": Trainer,
    "warm_start__": WarmStart,
    "harnesses__": HarnessPlan,
    "harnesses__limits__": Limits,
    "runtime__": RecipeRuntime,
}
WARM_STARTS = [("", "None"), ("solutions", "The reference solutions"), ("run", "A run's passed attempts")]


class RecipeFields(forms.Form):
    """Those that do not depend on the team or the environment."""

    use_required_attribute = False

    id = text_field("Id", help_text="For commands and the API. An id in use gets a new version.", max_length=64)
    title = text_field("Title")
    summary = text_field("Summary", max_length=2000)

    environment__name = text_field("Name", help_text="Of the environment to open.")
    environment__url = text_field("Server's address", "http://host:8000", "The operator must allow its host.", 2000)
    environment__settings = ConfigField(label="Settings", required=False, widget=code_box("name = value"))

    model_source = one_of(
        "Where it comes from",
        [("id", "The Hugging Face Hub"), ("folder", "An operator's folder"), ("run", "An earlier run's adapter")],
        widget=forms.RadioSelect,
    )
    model__id = text_field("Model", "Qwen/Qwen3-0.6B", "With safetensors weights and a chat template.")
    model__revision = text_field("Revision", "main", "A branch, tag or commit. It is saved as a commit.")

    grader__example = ProseField("A reply that passes", "With {answer} for the answer, if a format hides how.")
    no_system = forms.BooleanField(label="Use no system prompt", required=False)
    warm_start__source = one_of("Learn first from", WARM_STARTS, widget=forms.RadioSelect)
    harnesses__sandbox = one_of("Sandbox", [("bubblewrap", "bubblewrap"), ("docker", "Docker")])
    harnesses__image = text_field("Image", help_text="For tasks that name none.", max_length=256)

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        for prefix, model in TABLES.items():
            self.fields |= fields_of(model, prefix)
        for prefix, owner in (("defaults__", "a launch"), ("qualification__", "the qualification")):
            for name, field in fields_of(Size, prefix).items():
                field.label, self.fields[name] = f"{field.label} of {owner}", field
        self.fields["defaults__tasks"].label = "Held-out tasks of a launch"
        system = self.fields["prompt__system"]
        self.fields["prompt__system"] = ProseField(str(system.label), str(system.help_text))
