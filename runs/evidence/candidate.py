"""The evidence check for a checkpoint that Heldout scored, but did not train."""

from runs.evidence.comparison import Unavailable
from runs.evidence.wording import counted
from runs.protocol.digests import digest_of
from runs.protocol.manifest import CandidateRecord, JobManifest
from runs.protocol.vocabulary import Phase


def check_candidate(job: JobManifest, candidate: CandidateRecord) -> str:
    digest = digest_of(candidate.files)
    before, after = (
        getattr(job.phases.get(phase), "adapter_sha256", None) for phase in (Phase.BASELINE, Phase.EVALUATION)
    )
    if not candidate.files or after != digest:
        raise Unavailable("evidence_mismatch", "The weights that were evaluated are not the candidate's.")
    if before is not None:
        raise Unavailable("evidence_mismatch", "The baseline was scored with an adapter, not on the base model.")
    files = counted(len(candidate.files), "file")
    return f"Evaluation loaded the {candidate.kind} {candidate.id}: {files} with the digest {digest[:16]}."
