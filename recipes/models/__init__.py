from recipes.models.draft import Draft, SavedEnvironment
from recipes.models.grader_check import GraderCheck
from recipes.models.managed_run import Arm, ManagedRun
from recipes.models.play import Play, PlayStatus
from recipes.models.qualification import Qualification
from recipes.models.sweep import Sweep
from recipes.models.team_recipe import GraderUse, TeamRecipe

__all__ = [
    "Arm",
    "Draft",
    "GraderCheck",
    "GraderUse",
    "ManagedRun",
    "Play",
    "PlayStatus",
    "Qualification",
    "SavedEnvironment",
    "Sweep",
    "TeamRecipe",
]
