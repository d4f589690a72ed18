"""Tasks of Inspect, the evaluation framework."""

from environments.adapters.samples import SampleAdapter, SampleOptions


class InspectOptions(SampleOptions):
    # Which of several scores is the reward: a scorer's name, then a dot and a key if its value is a table.
    score: str | None = None


ADAPTER = SampleAdapter(
    name="inspect",
    environment="environments.adapters.inspect.adapter:Inspect",
    package="inspect-ai",
    # The first has `SampleSource` with epochs. Inspect's own conversions of messages need the second.
    requirements=("inspect-ai>=0.3.299", "openai"),
    judge="environment",
    settings_model=InspectOptions,
)
