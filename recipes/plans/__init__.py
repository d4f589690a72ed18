from recipes.plans.candidate import plan_candidate
from recipes.plans.custom import plan_command, plan_external
from recipes.plans.managed import plan_recipe
from recipes.plans.plan import Plan
from recipes.plans.sweep import plan_sweep
from recipes.requests import AnyLaunch, CandidateLaunch, CommandLaunch, RecipeLaunch
from teams.models import Membership


def plan_launch(member: Membership, launch: AnyLaunch) -> Plan:
    """A preview and a launch start from the same plan, so they cannot disagree."""
    if isinstance(launch, RecipeLaunch):
        sweeps = launch.settings.sweeps and launch.mode == "train_and_compare"
        return plan_sweep(member, launch) if sweeps else plan_recipe(member, launch)
    if isinstance(launch, CandidateLaunch):
        return plan_candidate(member, launch)
    if isinstance(launch, CommandLaunch):
        return plan_command(member, launch)
    return plan_external(launch)
