# ruff: noqa: F403
from console.settings.api import *
from console.settings.base import *
from console.settings.jobs import *
from console.settings.operations import *
from console.settings.security import *
from console.settings.services import *
from console.settings.web import *
