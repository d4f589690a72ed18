"""The checks of a recipe's small run. A fault that would make results wrong blocks it, and others only warn."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count, groupby
from random import Random
from statistics import fmean

import torch
from safetensors.torch import load_file
from torch import Tensor

from environments.check import Finding, check_environment, learnable
from environments.episodes import Judgement, Task
from recipes.compile import QualificationCheck
from recipes.definition import round_limit
from recipes.memory import longest_sequence
from runs.protocol.vocabulary import Outcome
from training.adapters import lora_config, weights_under
from training.loop import open_rollout_trainer
from training.policy import load_like
from training.rollouts import Rollout, Row
from training.session import Session
from training.workspace import SCRATCH, JobFailure

# Rounding in bfloat16 stays well under this. A sampler on other weights or another temperature does not.
MAX_LOGPROB_GAP = 0.15
CONTINUED_REPLIES = 8
LEAST_CONTINUED_TOKENS = 1024


def qualification_checks(session: Session, history: list[dict[str, float]]) -> list[QualificationCheck]:
    checks = [_model(session)]
    for name in session.recipes:
        groups = [group for group in session.groups if group[0].task.environment == name]
        own = [*_environment(session, name), _graded(groups), _room(session, name, groups)]
        trained = [group for group in session.trained_groups if group[0].task.environment == name]
        if trained and not session.recipe.distillation:
            own.append(_learnable(trained))
        checks += [check.model_copy(update={"name": f"{name}: {check.name}"}) for check in own] if name else own
    if session.request.trains:
        checks += [_update(session), _agreement(history), _longest(session)]
    return checks


def _model(session: Session) -> QualificationCheck:
    model, hardware = session.recipe.model, session.policy.hardware
    if model.revision is None:
        detail = f"{model.id} loaded on {hardware}. Its runs are held to the files that it has now."
        return QualificationCheck(name="The model loads from its files", passed=True, detail=detail)
    found = session.policy.folder.name
    detail = f"{model.id} loaded at {found}, on {hardware}."
    return QualificationCheck(name="The model loads at its revision", passed=found == model.revision, detail=detail)


def _environment(session: Session, name: str | None) -> list[QualificationCheck]:
    if session.recipes[name].harnesses:
        # Such tasks have no episodes of their own. Each was checked in a sandbox before it could be used.
        return []
    # A small set has few qualification tasks, and a share of few says little.
    tasks = [
        task for task in dict.fromkeys([*session.tasks.held_out, *session.tasks.training]) if task.environment == name
    ]
    driver, judge = session.episodes[name], session.judge_for(tasks[0])
    report = check_environment(driver.environment, tasks, max_turns=driver.max_turns, judge=judge)
    return list(map(_check_of, report.findings))


def _graded(groups: list[list[Rollout]]) -> QualificationCheck:
    rollouts = [rollout for group in groups for rollout in group]
    # An error, or a task whose opening leaves no room for a reply.
    unplayed = [rollout for rollout in rollouts if not rollout.rows]
    detail = f"{len(rollouts) - len(unplayed)} of {len(rollouts)} attempts had a reply and a grade."
    if unplayed:
        detail += f" The first that did not: {unplayed[0].judgement.reason}"
    blocking = 2 * len(unplayed) > len(rollouts)
    return QualificationCheck(name="Attempts are graded", passed=not unplayed, detail=detail, blocking=blocking)


def _room(session: Session, environment: str | None, groups: list[list[Rollout]]) -> QualificationCheck:
    """A reply that is cut off fails, so under too low a limit a model would be credited for being brief."""
    name, prompt = "Replies have room to end", session.recipes[environment].prompt
    if session.recipe.warm_start:
        # Only the baseline, which is played first, shows the model as it was before it was taught to be brief.
        groups = groups[
            : session.request.task_counts()[environment] * len(session.harnesses(environment, "evaluation"))
        ]
    played = [rollout for group in groups for rollout in group if rollout.rows]
    cut = [rollout for rollout in played if rollout.cut_off]
    detail = f"{len(cut):,} of {len(played):,} replies were cut off, under a limit of {prompt.max_new_tokens:,} tokens."
    if 2 * len(cut) <= len(played):
        return QualificationCheck(name=name, passed=True, detail=detail)
    if prompt.brevity:
        detail += " This recipe takes the limit as part of the task, so a gain may be no more than shorter replies."
    else:
        detail += f" {_remedy(session, cut)} If short replies are the aim, set prompt.brevity to true instead."
    return QualificationCheck(name=name, passed=False, detail=detail, blocking=not prompt.brevity)


def _remedy(session: Session, cut: list[Rollout]) -> str:
    """Lets some of the replies that were cut off run on, to see how much room they need."""
    prompt = session.recipes[cut[0].task.environment].prompt
    context = min(prompt.max_episode_tokens or math.inf, session.sampler.context)
    rows = [rollout.rows[-1] for rollout in cut[:: math.ceil(len(cut) / CONTINUED_REPLIES)]]
    going = [row for row in rows if len(row.token_ids) < context]
    if 2 * len(going) <= len(rows):
        wider = "Raise prompt.max_episode_tokens" if context < session.sampler.context else "Choose another model"
        return f"The whole conversation had room for only {context:,} tokens. {wider}, or use shorter tasks."
    most = max(4 * prompt.max_new_tokens, LEAST_CONTINUED_TOKENS)
    decoding, more = session.decoding(session.recipe.trainer.temperature), most - prompt.max_new_tokens
    limits = [replace(decoding, max_new_tokens=min(more, int(context) - len(row.token_ids))) for row in going]
    with session.sampler.together():
        asked = list(map(session.sampler.submit, [row.token_ids for row in going], limits, range(len(going))))
    rests = [future.result() for future in asked]
    lengths = [prompt.max_new_tokens + len(rest.token_ids) for rest in rests if rest.finish_reason == "stop"]
    if 2 * len(lengths) < len(going):
        found = f"With up to {most:,} tokens, only {len(lengths)} of {len(going)} ended."
        return f"{found} Set prompt.max_new_tokens above that, or choose a model that does not repeat itself."
    limit = min(round_limit(max(lengths)), context)
    return (
        f"Set prompt.max_new_tokens to {limit}: given that room, {len(lengths)} of {len(going)} that were tried ended."
    )


def _learnable(sampled: list[list[Rollout]]) -> QualificationCheck:
    results = [[(each.judgement.outcome, each.judgement.reward) for each in group] for group in sampled]
    return _check_of(learnable(results, sum(each.cut_off for group in sampled for each in group)))


def _check_of(finding: Finding) -> QualificationCheck:
    passed, blocking = finding.result == "passed", finding.result in ("passed", "failed")
    return QualificationCheck(name=finding.name, passed=passed, detail=finding.detail, blocking=blocking)


def _moves(session: Session) -> Iterator[Tensor]:
    if session.recipe.trainer.method == "full":
        # Evaluation has left the saved weights in the policy's model.
        model = session.policy.model
        first = load_like(model, session.start_adapter or session.policy.folder)
        return (now.cpu().float() - then for now, then in zip(model.parameters(), first.parameters(), strict=True))
    weights = load_file(session.workspace.outputs / session.recipe.trainer.weights_path)
    start = weights_under(lora_config(session.recipe), session.start_adapter) if session.start_adapter else {}
    # LoRA's second matrices start at zero, unless an adapter is continued.
    return (tensor.float() - start.get(name, 0) for name, tensor in weights.items() if "lora_B" in name)


def _update(session: Session) -> QualificationCheck:
    change = math.hypot(*(move.norm().item() for move in _moves(session)))
    what = session.recipe.trainer.weights_folder
    made_up = "made_up_rewards_in_step" in session.manifest.provenance
    if change == 0:
        detail = f"The {what} did not change. No group had both a better and a worse attempt to learn from."
    else:
        detail = f"The saved {what} moved by a norm of {change:.3g} in {session.settings.steps} steps."
        detail += " No group's rewards differed, so the last step was given made-up ones." * made_up
    # Made-up rewards cancel out where a group's attempts are all the same.
    blocking = not (made_up and change == 0)
    name = f"An update changes the {what}"
    return QualificationCheck(name=name, passed=0 < change < math.inf, detail=detail, blocking=blocking)


def _longest(session: Session) -> QualificationCheck:
    """The run's own replies may all have been short. This comes last, since full fine-tuning changes the model."""
    policy, recipe = session.policy, session.recipe
    rows = [row for group in session.groups for rollout in group for row in rollout.rows]
    openings = [len(row.prompt_ids) for row in rows]
    responses = [len(list(run)) for row in rows for sampled, run in groupby(row.loss_mask) if not sampled]
    tokens = longest_sequence(recipe, policy.context, max(openings, default=1), max(responses, default=0))
    row_of = partial(random_row, Random(0), len(policy.tokenizer), 1)

    def collect(model: object, step: int) -> list[Rollout]:
        # The first step makes the optimizer's state.
        return made_up_rollouts([row_of(1), row_of(1 if step == 1 else max(tokens - 1, 1))])

    settings = recipe.trainer.model_copy(update={"prompts_per_step": 1, "samples_per_prompt": 2})
    options = {"steps": 2, "collect": collect, "seed": 0, "folder": session.workspace.outputs / SCRATCH / "longest"}
    trainer = open_rollout_trainer(session, recipe.model_copy(update={"trainer": settings}), **options)
    trainer.args.save_strategy = "no"
    try:
        trainer.train()
    except torch.OutOfMemoryError:
        remedy = "Lower prompt.max_new_tokens or prompt.max_episode_tokens, or give the recipe more GPUs."
        raise JobFailure(f"The GPU ran out of memory on the longest sequence, of {tokens:,} tokens. {remedy}") from None
    trainer.release()
    detail = f"An update ran on {tokens:,} tokens: every turn and reply at its limit, after the longest prompt seen."
    return QualificationCheck(name="The longest sequence fits", passed=True, detail=detail)


def random_row(chance: Random, vocabulary: int, prompt_tokens: int, reply_tokens: int) -> Row:
    # Special tokens lie at either end of a vocabulary.
    prompt, reply = (
        chance.choices(range(vocabulary // 4, vocabulary // 2), k=n) for n in (prompt_tokens, reply_tokens)
    )
    return Row(prompt, reply, [1] * reply_tokens, [0.0] * reply_tokens)


def made_up_rollouts(rows: list[Row]) -> list[Rollout]:
    """One group, in which every other attempt is rewarded."""
    judgements = (Judgement(Outcome.SCORED, number % 2, None, "") for number in count())
    return [Rollout(Task("", ""), 0, next(judgements), [row], [], None) for row in rows]


def _agreement(history: list[dict[str, float]]) -> QualificationCheck:
    name = "Sampler and trainer agree"
    gaps = [figures["logprob_gap"] for figures in history if "logprob_gap" in figures]
    if not gaps:
        return QualificationCheck(name=name, passed=False, detail="No token was trained on, so none was compared.")
    detail = f"Their log-probabilities differ by {fmean(gaps):.2g} on average; the limit is {MAX_LOGPROB_GAP}."
    return QualificationCheck(name=name, passed=fmean(gaps) <= MAX_LOGPROB_GAP, detail=detail)
