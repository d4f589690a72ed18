from typing import Any, NamedTuple

from pydantic import Field

from environments.adapters.base import Adapter, Options


class Benchmark(NamedTuple):
    label: str
    questions: int
    # Where they lie in a download from Hugging Face.
    table: str
    documents: str


BULLETINS = "treasury_bulletins_parsed/transformed/*.txt"
BENCHMARKS = {
    "pro": Benchmark("OfficeQA Pro", 133, "officeqa_pro.csv", BULLETINS),
    "full": Benchmark("OfficeQA Full", 246, "officeqa_full.csv", BULLETINS),
    "pro-v2": Benchmark("OfficeQA Pro V2", 90, "officeqa_pro_v2.csv", "parsed_corpus/jsons/*.json"),
}


class OfficeQASettings(Options):
    # The relative error that a number may have. 0.01 is one percent.
    tolerance: float = Field(0, ge=0, le=1)


class OfficeQAAdapter(Adapter):
    def source(self, name: str, settings: dict[str, Any]) -> dict[str, Any]:
        label, count = BENCHMARKS[name][:2]
        sizes = {"distinct_tasks": count, "held_out_tasks": count, "evaluation_only": True}
        return {"adapter": self.name, "name": name, "label": label, "settings": settings, **sizes}


ADAPTER = OfficeQAAdapter(
    name="officeqa",
    environment="environments.adapters.officeqa.adapter:OfficeQA",
    judge="environment",
    default_name="pro",
    names=tuple(BENCHMARKS),
    settings_model=OfficeQASettings,
    folder="officeqa",
)
