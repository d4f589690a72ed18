from environments.adapters.base import Adapter

ADAPTER = Adapter(
    name="task_set",
    environment="environments.adapters.task_set.adapter:TaskSetEnvironment",
    judge="grader",
    shares_defaults=True,
    reads_task_sets=True,
)
