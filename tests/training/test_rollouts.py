import pytest
from transformers import AutoTokenizer

from environments.episodes import Judgement, Task
from recipes.definition import find_recipe
from recipes.training.chat import Chat
from recipes.training.episode_driver import EpisodeDriver
from recipes.training.health import health_of
from recipes.training.sampler import Decoding
from runs.protocol.vocabulary import Outcome

DECODING = Decoding(8, 1.0, frozenset({2}))


class Guessing:
    """Says "Again." until it hears the expected answer."""

    def episode(self, task):
        return Guess(task)


class Guess:
    def __init__(self, task):
        self.task = task

    def start(self):
        if self.task.prompt == "broken":
            raise ConnectionError("no server")
        return [{"role": "user", "content": self.task.prompt}]

    def step(self, reply):
        if reply.text == self.task.expected:
            return Judgement(Outcome.PASSED, 1.0, reply.text, "Right.")
        return [{"role": "user", "content": "Again."}]


class Counting:
    """Replies 1 at its first call, then 2, and so on. The second reply is cut off."""

    def __init__(self, tokenizer):
        self.tokenizer, self.batches = tokenizer, []

    def sample(self, prompts, decoding):
        self.batches.append(len(prompts))
        ids = self.tokenizer.encode(str(len(self.batches))) + ([] if len(self.batches) == 2 else [2])
        return [decoding.completion(ids, [-0.5] * len(ids)) for _ in prompts]


@pytest.fixture
def driver(real_model_folder):
    tokenizer = AutoTokenizer.from_pretrained(real_model_folder)
    return EpisodeDriver(Guessing(), Chat(tokenizer, find_recipe("arithmetic-135m").prompt), Counting(tokenizer))


def test_turns_join_into_the_templates_own_text_with_the_environments_tokens_masked(driver):
    short, long = driver.play([Task("Guess.", "1"), Task("Guess more.", "3")], 1, DECODING)
    assert driver.sampler.batches == [2, 1, 1]
    [row], tokenizer = long.rows, driver.chat.tokenizer
    whole = tokenizer.apply_chat_template(long.messages, tokenize=False)
    assert tokenizer.decode(row.prompt_ids + row.completion_ids) == whole.removesuffix("\n")
    sampled = [token for token, own in zip(row.completion_ids, row.loss_mask, strict=True) if own]
    assert tokenizer.decode(sampled) == "1<|im_end|>23<|im_end|>"
    assert short.rows[0].loss_mask == [1, 1]


def test_an_episode_that_cannot_start_is_an_error_and_stays_out_of_the_figures(driver):
    rollouts = driver.play([Task("broken", "1"), Task("Guess.", "1"), Task("Guess more.", "2")], 2, DECODING)
    assert [rollout.group for rollout in rollouts] == [0, 0, 1, 1, 2, 2]
    assert rollouts[0].judgement == Judgement(
        Outcome.ERROR, None, None, "The environment failed: ConnectionError: no server"
    )
    assert health_of(rollouts, sampling_seconds=2) == {
        "reward": 1,
        "no_contrast_share": 1,
        "truncation_rate": 0.5,
        "completion_length": 2.5,
        "entropy": 0.5,
        "tokens_per_second": 5,
    }
