from runs.models.attempt import Attempt, PartTally, PhaseTally, Rejection, SearchBlock, SpanTally, StepTally, Trace
from runs.models.cluster import ClusterJob
from runs.models.evidence import Document, Evidence, Look, LookKey, TrainingRecord
from runs.models.files import EarlierOutput, LogChunk, Output, UnstoredFiles, Upload
from runs.models.media import Media, MediaChunk, MediaTally, MediaUse
from runs.models.metric import MetricOutline, MetricPoint, MetricSeries
from runs.models.run import Charge, PendingDeletion, RankExit, Run, SpoolPosition, Worker
from runs.models.webhook import Delivery, DeliveryStatus, Shape, Topic, Webhook

__all__ = [
    "Attempt",
    "Charge",
    "ClusterJob",
    "Delivery",
    "DeliveryStatus",
    "Document",
    "EarlierOutput",
    "Evidence",
    "LogChunk",
    "Look",
    "LookKey",
    "Media",
    "MediaChunk",
    "MediaTally",
    "MediaUse",
    "MetricOutline",
    "MetricPoint",
    "MetricSeries",
    "Output",
    "PartTally",
    "PendingDeletion",
    "PhaseTally",
    "RankExit",
    "Rejection",
    "Run",
    "SearchBlock",
    "Shape",
    "SpanTally",
    "SpoolPosition",
    "StepTally",
    "Topic",
    "Trace",
    "TrainingRecord",
    "UnstoredFiles",
    "Upload",
    "Webhook",
    "Worker",
]
