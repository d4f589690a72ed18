from environments.check.findings import CheckReport, Finding
from environments.check.learning import learnable
from environments.check.run import check_environment

__all__ = ["CheckReport", "Finding", "check_environment", "learnable"]
