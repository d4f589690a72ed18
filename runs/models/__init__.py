from runs.models.attempt import Attempt, Trace
from runs.models.charge import Charge
from runs.models.evidence import Document, Evidence, Look, LookKey, TrainingRecord
from runs.models.files import EarlierOutput, LogChunk, Output, UnstoredFiles, Upload
from runs.models.metric import MetricOutline, MetricPoint, MetricSeries
from runs.models.rank_exit import RankExit
from runs.models.rejection import Rejection
from runs.models.run import PendingDeletion, Run
from runs.models.spool_position import SpoolPosition
from runs.models.tally import PhaseTally, SpanTally, StepTally
from runs.models.webhook import Delivery, DeliveryStatus, Shape, Topic, Webhook
from runs.models.worker import Worker

__all__ = [
    "Attempt",
    "Charge",
    "Delivery",
    "DeliveryStatus",
    "Document",
    "EarlierOutput",
    "Evidence",
    "LogChunk",
    "Look",
    "LookKey",
    "MetricOutline",
    "MetricPoint",
    "MetricSeries",
    "Output",
    "PendingDeletion",
    "PhaseTally",
    "RankExit",
    "Rejection",
    "Run",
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
