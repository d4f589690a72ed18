"""Plans the runs whose results are self-reported: a user's command, or a job that runs elsewhere."""

from uuid import UUID

from environments.catalog import find_entry
from heldout.files import matches
from recipes.plans.plan import Plan, described_run, spending_limit_of
from recipes.queries.trained import ended_run
from recipes.requests import CodeSource, CommandLaunch, ExternalLaunch, InputSource, Launch, SelfReportedLaunch
from recipes.runtime import TRAINING_LABEL
from runs.models import Run
from runs.protocol.spec import Code, Input, RunSpec, StoredFile, name_from_command
from runs.protocol.vocabulary import RunKind, Runtime
from runs.queries.spending import may_use_process
from runs.queries.workers import lacks, online_workers
from teams.models import Membership
from teams.refusals import Conflict, Forbidden, Refused

# The columns of a run that a custom or external launch sets as given, besides those that every launch has.
LABEL_FIELDS = {field.name for field in Run._meta.concrete_fields} & (
    SelfReportedLaunch.model_fields.keys() - Launch.model_fields.keys()
)
_SPEC_FIELDS = {"command", "setup_command", "image", "gpus", "memory_mb", "disk_mb", "env", "secrets", "outputs"}


def plan_external(launch: ExternalLaunch) -> Plan:
    run = _labelled(RunKind.EXTERNAL, launch, "External run")
    run.idle_timeout = launch.idle_timeout
    return Plan(runs=[run], problems=_environment_problems(launch))


def plan_command(member: Membership, launch: CommandLaunch) -> Plan:
    spec = RunSpec(
        **launch.model_dump(include=_SPEC_FIELDS),
        cluster=launch.cluster,
        nodes=launch.nodes,
        runtime=launch.runtime or default_runtime(member, launch.image, launch.cluster),
        code=launch.code and code_of(member, launch.code),
        inputs=[_input(member, source, f"inputs.{index}") for index, source in enumerate(launch.inputs)],
        grace_seconds=launch.grace_seconds,
        job={"config": launch.config},
    )
    run = _labelled(RunKind.CUSTOM, launch, name_from_command(launch.command))
    run.spec = spec.model_dump(mode="json")
    run.spending_limit, run.time_limit = spending_limit_of(member, launch), launch.time_limit
    return Plan(runs=[run], problems=[*_environment_problems(launch), *_spec_problems(spec)])


def pin_to_training_worker(plan: Plan, work: str = "Merging") -> Plan:
    """Ties a merge or a chat to the runtime of the cheapest worker that has the training libraries."""
    [run] = plan.runs
    spec = run.specification.model_copy(update={"requires": {}})
    able = (each for each in online_workers() if TRAINING_LABEL in each.labels and not lacks(spec, each))
    if worker := min(able, key=lambda each: (each.draining, each.price_per_hour), default=None):
        run.spec = run.spec | {"requires": {TRAINING_LABEL: worker.labels[TRAINING_LABEL]}}
    else:
        needs = f"{'a GPU, ' * bool(spec.gpus)}the training libraries and the {spec.runtime} runtime"
        plan.problems.append(Conflict(f"{work} needs an online worker that has {needs}, and can read the base model."))
    return plan


def default_runtime(member: Membership, image: str | None = None, cluster: str | None = None) -> Runtime:
    if image:
        return Runtime.DOCKER
    return Runtime.PROCESS if may_use_process(member, cluster) else Runtime.BUBBLEWRAP


def _labelled(kind: RunKind, launch: SelfReportedLaunch, default_name: str) -> Run:
    run = described_run(kind, launch, default_name)
    for name in LABEL_FIELDS:
        setattr(run, name, getattr(launch, name))
    entry = find_entry(launch.environment) if launch.environment else None
    run.environment_label = launch.environment_label or (entry.name if entry else None)
    return run


def _environment_problems(launch: SelfReportedLaunch) -> list[Refused]:
    if launch.environment is None:
        return []
    entry = find_entry(launch.environment)
    if entry is None:
        return [Refused(f"The catalog has no environment {launch.environment!r}.", "environment")]
    if entry.evaluation_only and launch.mode != "evaluate":
        return [Refused(f"{entry.name} is for evaluation only, so the mode must be evaluate.", "environment")]
    return []


def _spec_problems(spec: RunSpec) -> list[Refused]:
    problems = []
    if (spec.runtime == Runtime.DOCKER) != bool(spec.image):
        problems.append(Refused("The docker runtime needs an image, and the other runtimes take none.", "image"))
    if len({item.name for item in spec.inputs}) < len(spec.inputs):
        problems.append(Refused("Two inputs have the same name.", "inputs"))
    if twice := sorted(spec.env.keys() & spec.secrets):
        problems.append(Refused(f"{twice[0]} is both a variable and a secret.", "env"))
    return problems


def code_of(member: Membership, source: CodeSource, field: str = "code") -> Code:
    if source.upload:
        return Code(archive=_upload(member, source.upload, f"{field}.upload"))
    code = Code(git_url=source.git_url, git_ref=source.git_ref)
    if needs_workers_keys(code) and not may_use_process(member):
        sentence = "Only owners of the operator's team can use the worker's paths and keys. Use https."
        raise Forbidden(sentence, f"{field}.git_url")
    return code


def needs_workers_keys(code: Code | None) -> bool:
    """The worker fetches code before any sandbox exists, with its own files and SSH keys in reach."""
    return bool(code and code.git_url and not code.git_url.startswith(("https://", "http://")))


def _input(member: Membership, source: InputSource, field: str) -> Input:
    if source.upload:
        upload = _upload(member, source.upload, f"{field}.upload")
        return Input(name=source.name, files=[upload], origin=f"upload {source.upload}")
    if source.run:
        files = _outputs(member, source.run, source.path or "**", field)
        return Input(name=source.name, files=files, origin=f"run {source.run}")
    return Input(name=source.name, folder=source.folder, origin=f"folder {source.folder}")


def _upload(member: Membership, upload_id: UUID, field: str) -> StoredFile:
    upload = member.team.uploads.filter(pk=upload_id).first()
    if upload is None:
        raise Refused(f"The team has no upload {upload_id}.", field)
    return upload.as_stored_file()


def _outputs(member: Membership, run_id: UUID, pattern: str, field: str) -> list[StoredFile]:
    run = ended_run(member, run_id, f"{field}.run")
    files = [output.as_stored_file() for output in run.outputs.order_by("path") if matches(pattern, output.path)]
    if not files:
        raise Refused(f"{run.name} has no output that matches {pattern}.", f"{field}.path")
    return files
