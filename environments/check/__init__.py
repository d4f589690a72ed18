from environments.check.findings import CheckReport, Finding, learnable
from environments.check.run import check_environment

__all__ = ["CheckReport", "Finding", "check_environment", "learnable"]
