from django import forms

from console.web.building.widgets import ProseField, count, flag, number, one_of, several_of
from console.web.plans.launch_form import text_field
from console.web.plans.lists import ConfigField, code_box
from recipes.trainer_values import LABELS

PLACES = [
    ("reply", "The whole reply"),
    ("last_line", "Its last line"),
    ("boxed", "In \\boxed{}"),
    ("tag", "In a tag"),
    ("after", "After a marker"),
    ("pattern", "Where a pattern finds it"),
]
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

    grader__answer__place = one_of("Where the answer is", PLACES)
    grader__answer__text = text_field("Tag, marker or pattern", "answer", max_length=2000)
    grader__example = ProseField("A reply that passes", "With {answer} for the answer, if a format hides how.")

    prompt__system = ProseField("System prompt", "Left empty, it asks for the answer where the grader looks for it.")
    no_system = flag("Use no system prompt")
    prompt__max_new_tokens = count(
        "Tokens in a reply", "Left empty, it fits the tasks and the model. A reply that is cut off fails."
    )
    prompt__brevity = flag("Brevity is the aim: qualify even if most replies are cut off")
    prompt__max_turns = count("Turns in an episode")
    prompt__max_episode_tokens = count("Tokens in an episode")
    prompt__template_options = ConfigField(
        label="Options of the chat template",
        required=False,
        widget=code_box("enable_thinking = true", 2),
        help_text="Left empty, thinking is turned off where the model's template allows that.",
    )

    trainer__learning_rate = number(LABELS["learning_rate"], "Left empty, it follows the model's size.")
    trainer__lora_rank = count(LABELS["lora_rank"])
    trainer__lora_alpha = count(LABELS["lora_alpha"])
    trainer__prompts_per_step = count(LABELS["prompts_per_step"])
    trainer__samples_per_prompt = count(LABELS["samples_per_prompt"])
    trainer__temperature = number(LABELS["temperature"])
    trainer__kl_coefficient = number(LABELS["kl_coefficient"])
    trainer__checkpoint_steps = count("Steps between checkpoints")
    trainer__open = several_of("Open settings", LABELS.items(), "A launch may override or sweep these.")

    warm_start__source = one_of("Learn first from", WARM_STARTS, widget=forms.RadioSelect)
    warm_start__examples = count("Most examples")
    warm_start__epochs = count("Epochs")
    warm_start__batch_size = count("Batch size")
    warm_start__learning_rate = number("Warm start's learning rate")

    harnesses__sandbox = one_of("Sandbox", [("bubblewrap", "bubblewrap"), ("docker", "Docker")])
    harnesses__image = text_field("Image", help_text="For tasks that name none.", max_length=256)
    harnesses__concurrency = count("Sandboxes at a time")
    harnesses__limits__turns = count("Calls to the model")
    harnesses__limits__seconds = count("Seconds")
    harnesses__limits__cpus = count("Processor cores")
    harnesses__limits__memory_mb = count("Memory, in MiB")
    harnesses__limits__disk_mb = count("Files written, in MiB")
    harnesses__limits__processes = count("Processes and threads")

    runtime__device = one_of("Runs on", [("any", "A CPU or a CUDA GPU"), ("cuda", "A CUDA GPU")])
    runtime__gpus = count("GPUs", "Of one worker. On a CPU, as many processes.")
    runtime__grace_seconds = count("Seconds to save on a stop")
    defaults__tasks = count("Held-out tasks of a launch")
    defaults__steps = count("Steps of a launch")
    qualification__tasks = count("Tasks of the qualification")
    qualification__steps = count("Steps of the qualification")
