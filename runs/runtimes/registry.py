"""The runtimes, and how a job is killed and cleaned up in any of them.

The Docker SDK is imported only where it is used, because loading it would be billed to every run.
"""

from heldout.capture.log import Log
from runs.protocol.vocabulary import Runtime
from runs.runtimes import bubblewrap, cloud, processes
from runs.runtimes.folder import Assignment, Ending, RunFolder
from runs.runtimes.job import Job
from runs.runtimes.process import ProcessJob

KEEPER_DIED = "The process that kept the job died or froze, so the job was ended."
HOST_FAILED = "The job and the processes that watched it ended without a report, as when a host restarts."


def job_class(runtime: Runtime) -> type[Job]:
    if runtime == Runtime.DOCKER:
        from runs.runtimes.container import ContainerJob

        return ContainerJob
    return bubblewrap.BubblewrapJob if runtime == Runtime.BUBBLEWRAP else ProcessJob


def available_runtimes() -> list[Runtime]:
    from runs.runtimes import container

    sandboxes = {Runtime.BUBBLEWRAP: bubblewrap.is_available(), Runtime.DOCKER: container.is_available()}
    return [Runtime.PROCESS, *(runtime for runtime, available in sandboxes.items() if available)]


def kill_job(assignment: Assignment, *, own: bool) -> bool:
    """Returns only when the last process is known to be gone, and says whether there was any."""
    # A local engine's containers are processes of this host, so they can be killed even if the engine hangs.
    found = processes.kill_all(assignment.run_id, own=own)
    if assignment.spec.rollout_runtime == Runtime.DOCKER or (assignment.spec.runtime == Runtime.DOCKER and not found):
        from runs.runtimes.container import kill_containers

        return kill_containers(assignment.run_id) or found
    return found


def clear_job(assignment: Assignment) -> None:
    """Remove what a killed job has outside its folder. It can be slow, so it comes after the end of the bill."""
    if Runtime.DOCKER in (assignment.spec.runtime, assignment.spec.rollout_runtime):
        from runs.runtimes.container import remove_containers

        remove_containers(assignment.run_id)
    if assignment.spec.cloud_sandbox:
        cloud.clear_sandboxes(assignment.spec.cloud_sandbox, assignment.run_id)


def end_orphaned_job(folder: RunFolder, *, own: bool) -> None:
    """Kills what is left of a job whose keeper is gone, and writes its ending. `own`: this process started it."""
    assignment = folder.assignment()
    if folder.ending():
        # A git that the keeper started in its last moment may have escaped it.
        processes.kill_all(assignment.run_id, own=own)
    else:
        found = kill_job(assignment, own=own)
        seconds = assignment.elapsed() if found else folder.last_alive()
        sentence = KEEPER_DIED if found or own else HOST_FAILED
        folder.reserve.unlink(missing_ok=True)
        Log(folder.log, assignment.log_limit_mb).note(sentence)
        folder.end(Ending(seconds=seconds, lost=sentence))
    clear_job(assignment)
