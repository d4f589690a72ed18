from environments.graders.grade import Grade, Grader, Submission
from environments.graders.text import GRADERS, TextGrader

__all__ = ["GRADERS", "Grade", "Grader", "Submission", "TextGrader"]
