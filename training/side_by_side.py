"""A chat's process: it holds a run's base and trained model, and answers turns until its gateway has no more."""

import os
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import torch
from jinja2 import TemplateError
from peft import PeftModel

import heldout
from environments import media
from recipes.compile import CANDIDATE_INPUT
from recipes.side_by_side import TURNS, Answer, ChatJob, Question, Side, SideReply
from runs.protocol.endpoints import gateway
from training.download import download_model, model_digest, take_token
from training.hardware import claim_hardware
from training.merge import is_for_encoders
from training.policy import Policy, load_like, load_policy
from training.processor import UnusableMedia
from training.samplers.base import Decoding, PromptTooLong, Sampler
from training.samplers.generate import GenerateSampler
from training.weights import is_adapter
from training.workspace import JobFailure, input_folder


def load_sides(job: ChatJob) -> tuple[Policy, dict[Side, Sampler]]:
    """Not vLLM, which takes a billed minute to start and pays that back only in large batches."""
    folder, weights = download_model(job.model, take_token()), input_folder(CANDIDATE_INPUT)
    if model_digest(job.model, folder, None) != job.model_digest:
        raise JobFailure(f"The files of {job.model.id} have changed since the run trained on them.")
    policy = load_policy(folder, hardware := claim_hardware(), job.method, with_encoders=is_for_encoders(weights))
    base = GenerateSampler(policy.model, policy.context, policy.encoder)
    if is_adapter(weights):
        # The two share the base model's weights.
        trained = GenerateSampler(policy.model, policy.context, policy.encoder)
        trained.load_weights(PeftModel.from_pretrained(policy.model, str(weights), torch_device=hardware.device), 1)
    else:
        whole = policy.with_model(weights, load_like(policy.model, weights).to(hardware.device))
        trained = GenerateSampler(whole.model, policy.context, whole.encoder)
    print(f"Loaded {job.model.id} and the trained weights on {hardware}.")
    return policy, {"base": base, "trained": trained}


def reply_to(question: Question, side: Side, job: ChatJob, policy: Policy, sampler: Sampler) -> SideReply:
    """Both sides draw the same random numbers, as they do when they are scored."""
    chat, began = policy.chat(job.prompts[question.environment]), time.monotonic()
    decoding = Decoding(chat.prompt.max_new_tokens, job.temperature, policy.stop_ids, 1, chat.stop_text)
    try:
        prompt = chat.prompt_ids(chat.opening(media.stored_messages(question.messages[side])))
        said = sampler.submit(prompt, decoding, question.turn).result()
    except PromptTooLong as error:
        return SideReply(error=f"{error} Start a new conversation.")
    except (UnusableMedia, JobFailure, media.MediaError) as error:
        return SideReply(error=str(error))
    except TemplateError as error:
        return SideReply(error=f"The model's chat template refused the conversation: {str(error).rstrip('.')}.")
    return SideReply(
        text=chat.read(prompt, said.token_ids)["content"],
        tokens=len(said.token_ids),
        truncated=said.finish_reason == "length",
        seconds=time.monotonic() - began,
    )


def serve(job: ChatJob) -> None:
    policy, samplers = load_sides(job)
    with ExitStack() as opened:
        for sampler in samplers.values():
            opened.enter_context(closing(sampler))
        while asked := gateway("GET", TURNS).raise_for_status().content:
            question = Question.model_validate_json(asked)
            for side, sampler in samplers.items():
                answer = Answer(turn=question.turn, side=side, reply=reply_to(question, side, job, policy, sampler))
                gateway("PUT", TURNS, answer.model_dump_json()).raise_for_status()
            print("Answered a message.")
    print("Nothing more was asked, so the chat has ended.")


def main() -> int:
    try:
        serve(ChatJob.model_validate_json(Path(os.environ["HELDOUT_SPEC"]).read_bytes()))
    except torch.OutOfMemoryError:
        heldout.fail("The GPU ran out of memory for the two models and the conversation.")
    except JobFailure as failure:
        heldout.fail(str(failure))
    else:
        return 0
    return 1


if __name__ == "__main__":
    sys.exit(main())
