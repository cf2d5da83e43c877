"""Few-shot evaluation: episodes, the linear probe, metric heads, and statistics."""

from dnc_ext.fewshot.episodes import Episodes, sample_episodes
from dnc_ext.fewshot.evaluation import evaluate, evaluate_head, probe, score_head
from dnc_ext.fewshot.head_file import load_head, save_with_head
from dnc_ext.fewshot.heads import CTX, DSN, FRN, Head, ProtoNet
from dnc_ext.fewshot.score import Score
from dnc_ext.fewshot.significance import wilcoxon
from dnc_ext.inference.embedding import embed_maps

__all__ = [
    "CTX",
    "DSN",
    "FRN",
    "Episodes",
    "Head",
    "ProtoNet",
    "Score",
    "embed_maps",
    "evaluate",
    "evaluate_head",
    "load_head",
    "probe",
    "sample_episodes",
    "save_with_head",
    "score_head",
    "wilcoxon",
]
