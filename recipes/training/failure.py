class Stopped(Exception):
    """SIGTERM arrived during training, and the work so far has been saved."""


class JobFailure(Exception):
    """The run cannot go on. The message is a sentence for its owner, and becomes the run's reason."""


class SamplerFailure(JobFailure):
    """Another process that sampling needs is gone or has refused. The trainer's own state is intact."""

    def __init__(self, sentence: str, output: str = "") -> None:
        super().__init__(sentence)
        # That process's last words, for the log.
        self.output = output
