from environments.graders.grade import Grade, Grader, Submission
from environments.graders.text import GRADERS, GraderKind, TextGrader

__all__ = ["GRADERS", "Grade", "Grader", "GraderKind", "Submission", "TextGrader"]
