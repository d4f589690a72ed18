"""A team's own tasks, model and recipe."""

import io

from environments.actions import create_task_set
from runs.actions.storage import store_upload

SUMS = [(f"{a}+{b}=", a + b) for a in range(1, 11) for b in range(1, 9)]
WORDS = [(f"Spell {n}?", "xyz"[n % 3] * (n % 4 + 1)) for n in range(40)]
# Few and short enough for a model with random weights.
SMALL = {
    "prompt": {"system": "", "max_new_tokens": 4, "brevity": True},
    "trainer": {"lora_rank": 4, "prompts_per_step": 2, "samples_per_prompt": 4},
    "defaults": {"tasks": 6, "steps": 2},
    "qualification": {"tasks": 2, "steps": 1},
}


def task_set_of(member, name="sums", rows=SUMS, **options):
    text = "question,answer\n" + "".join(f"{question},{answer}\n" for question, answer in rows)
    upload = store_upload(member, f"{name}.csv", io.BytesIO(text.encode()))
    return create_task_set(member, {"files": [{"upload": str(upload.id)}], "options": options})[0]


def save_tiny_model(folder):
    from tests.training.tiny import tiny_policy

    policy = tiny_policy()
    policy.model.save_pretrained(folder)
    policy.tokenizer.save_pretrained(folder)
    return folder


def saved(client, status=201, **body):
    response = client.post("/api/v1/recipes/", {"id": "sums", "environment": {"task_set": "sums"}} | body)
    assert response.status_code == status, response.content
    return response.json()
