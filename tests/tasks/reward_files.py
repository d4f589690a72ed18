"""Reward files as people write them for TRL and verl. They are made up."""

from environments.graders.uploads import reward_file, stored_name
from heldout.files import grader_content

FILES = {
    "factory.py": """
def make(limit):
    def reward(completions, **kw):
        return [float(len(c[0]["content"]) < limit) for c in completions]
    return reward


brief = make(200)
""",
    "group_length.py": """
def reward(completions, answer, **kw):
    sizes = [len(c[0]["content"]) for c in completions]
    low, high = min(sizes), max(sizes)
    if low == high:
        return [0.0] * len(sizes)
    return [0.5 - (n - low) / (high - low) for n in sizes]
""",
    "helper.py": """
from my_helpers import clean


def reward(completions, answer, **kw):
    return [float(clean(c[0]["content"]) == a) for c, a in zip(completions, answer)]
""",
    "integer_answer.py": """
def reward(completions, answer, **kw):
    return [float(int(c[0]["content"]) == a) for c, a in zip(completions, answer)]
""",
    "my_helpers.py": """
def clean(text):
    return text.strip()
""",
    "only_completion_ids.py": """
def reward(completion_ids, **kw):
    return [float(len(ids) < 50) for ids in completion_ids]
""",
    "uses_completion_ids.py": """
def reward(completions, completion_ids, answer, **kw):
    return [float(c[0]["content"] == a) + 1 / (1 + len(ids)) for c, ids, a in zip(completions, completion_ids, answer)]
""",
    "uses_trainer_state.py": """
def reward(completions, answer, trainer_state, **kw):
    ramp = 1 + trainer_state.global_step / trainer_state.max_steps
    return [ramp * (c[0]["content"] == a) for c, a in zip(completions, answer)]
""",
    "verl_style.py": """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return float(solution_str.strip() == ground_truth)
""",
}


def written(folder, files=FILES):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source)
    return folder


def staged(inputs, path, **settings):
    """A part for the file's first function, which is put where a job finds it."""
    file = reward_file({path.name: grader_content(path)})
    (inputs / "grader").mkdir(parents=True, exist_ok=True)
    (stored := inputs / "grader" / stored_name(file.content)).write_bytes(file.content)
    return {"kind": "python", "sha256": stored.stem, "function": file.functions[0], **settings}
