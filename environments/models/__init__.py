from environments.models.grader_file import GraderFile
from environments.models.task_set import TaskSet

__all__ = ["GraderFile", "TaskSet"]
