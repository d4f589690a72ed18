"""A library's own loop as an episode, and the tasks of a library's own data sets."""

from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from environments.adapters.samples import Sample, SampleOptions, Samples
from environments.episodes import Reply, Split, Task
from environments.host.client import HostedEnvironment, recite
from environments.splits import split_of
from recipes.definition import QUICKSTART, Prompt, find_recipe
from runs.protocol.vocabulary import Outcome
from tests.support.adapters import install_adapter
from tests.training.test_rollouts import END, Reciting, played, sampled
from training.chat import Chat
from training.download import download_model

# It asks twice in one conversation, and then in a new one. Each reply of "1" is paid a third.
LOOP = """
    import asyncio
    from environments.adapters.model_calls import LoopEpisode, NoMoreTurns, judged

    async def play(episode):
        async def ask(*texts):
            roles = ("user", "assistant", "user")
            messages = [{"role": role, "content": text} for role, text in zip(roles, texts)]
            said.append((await asyncio.wrap_future(episode.ask({"messages": messages, "stop": "!"}))).text)
            if said[-1] == "crash":
                raise ValueError("broken")

        said = []
        try:
            await ask("First?")
            await ask("First?", said[0], "Second?")
            await ask("Afresh?")
        except NoMoreTurns:
            pass
        return judged(said.count("1") / 3, 0.6, "Counted.")

    class Adapter(Environment):
        def __init__(self, *_): pass
        def episode(self, task): return LoopEpisode(play)
"""
TASK = Task("First?", "")


def test_a_new_prompt_is_a_new_row_of_the_very_tokens_sampled(tmp_path, monkeypatch):
    install_adapter(tmp_path, monkeypatch, "looping", LOOP)
    tokenizer = AutoTokenizer.from_pretrained(download_model(find_recipe(QUICKSTART).model))
    chat, sampler = (
        Chat(tokenizer, Prompt(system="Count.", max_new_tokens=9)),
        Reciting(tokenizer, [f"1{END}", f"ab{END}"]),
    )
    with HostedEnvironment("looping", "any") as hosted:
        [rollout] = played(hosted, chat, sampler, [TASK])
    tokens = [tokenizer.convert_ids_to_tokens(sampled(row)) for row in rollout.rows]
    assert tokens == [["1", END, "a", "b", END], ["1", END]]
    afresh = tokenizer.decode(rollout.rows[1].prompt_ids)
    assert "Count." in afresh and "Afresh?" in afresh and "First?" not in afresh
    assert (rollout.judgement.reward, rollout.usage.turns) == (2 / 3, 3)


def test_a_loop_that_is_cut_short_is_paid_its_own_score_and_does_not_pass(tmp_path, monkeypatch):
    install_adapter(tmp_path, monkeypatch, "looping", LOOP)
    one = Reply("1")
    scripts = [[Reply("1!more"), one, one], [one, one], [one, one, Reply("1", truncated=True)], [Reply("crash")]]
    with HostedEnvironment("looping", "any") as hosted:
        endings = [each.ending for each in recite(hosted, [TASK] * 4, scripts)]
    assert [(each.outcome, each.reward) for each in endings] == [
        (Outcome.PASSED, 1),
        (Outcome.FAILED, 2 / 3),
        (Outcome.FAILED, 1),
        (Outcome.ERROR, None),
    ]


NUMBERS = st.lists(st.integers(0, 60), max_size=60)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(NUMBERS.filter(bool), NUMBERS)
def test_no_question_is_both_held_out_and_trained_on_whatever_the_library_calls_its_sets(training, evaluation):
    def samples(numbers, side):
        return [Sample(None, f"Question {each}?", str(each), [side, row]) for row, each in enumerate(numbers)]

    def splits(held_out):
        tasks = list(Samples(SampleOptions(), samples(training, "train"), samples(held_out, "test")).tasks(0))
        assert sorted(int(task.expected) for task in tasks) == sorted({*training, *held_out})
        return {int(task.expected): split_of(task) for task in tasks}

    assert all(splits(evaluation)[each] is Split.HELD_OUT for each in set(evaluation) - set(training))
    assert splits(training) == splits([])


def test_a_training_question_is_not_held_out_for_having_another_answer_or_label_there():
    def tasks(answer, held_out_answer, **options):
        sides = (answer, "train"), (held_out_answer, "test")
        sets = [
            [Sample(side, f"Question {each}?", said, {"split": side}) for each in range(40)] for said, side in sides
        ]
        samples = Samples(SampleOptions(**options), *sets)
        return [(task.prompt, split_of(task), samples.of(task).own) for task in samples.tasks(0)]

    assert len(tasks("1", "1")) == 40
    assert tasks("It is 1.", "1") == tasks("", "") == tasks("1", "1")
    assert {each[1:] for each in tasks("It is 1.", "1", evaluation_only=True)} == {(Split.HELD_OUT, "test")}


def test_copies_of_a_question_in_one_set_stay_together_and_a_games_secrets_do_not():
    def splits(training, held_out=()):
        found = {}
        for task in Samples(SampleOptions(), training, held_out).tasks(0):
            found.setdefault(task.prompt, set()).add(split_of(task, validating=True))
        return found

    forms = [("1", None), ("It is 1.", None), ("", "easy"), ("", "hard")]
    copies = [Sample(None, f"Question {each}?", *form) for each in range(40) for form in forms]
    assert splits(copies) == splits(copies, copies) == splits(copies[::4])
    assert splits(copies[:120], copies[80:]) == splits(copies[:120:4], copies[80::4])
    games = [Sample(None, f"Guess a word of {size}.", str(word), None) for size in (4, 5) for word in range(40)]
    assert all(found >= {Split.HELD_OUT, Split.TRAINING} for found in splits(games).values())
