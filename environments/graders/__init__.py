from environments.graders.comparing import GRADERS, TextGrader
from environments.graders.grade import Grade, Grader, Submission

__all__ = ["GRADERS", "Grade", "Grader", "Submission", "TextGrader"]
