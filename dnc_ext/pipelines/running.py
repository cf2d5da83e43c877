"""The main job: split, adapt, score the source and the adapted model, and save."""

from typing import Any

from dnc_ext import distributed
from dnc_ext.adapt import save_adapter
from dnc_ext.data import load_digits, load_images
from dnc_ext.errors import InputError
from dnc_ext.files import write_atomically
from dnc_ext.inference import embed
from dnc_ext.inference.classifiers import check_classifier
from dnc_ext.pipelines.adapting import adapt, started
from dnc_ext.pipelines.job import Job
from dnc_ext.pipelines.outputs import write_result
from dnc_ext.pipelines.stages import (
    Say,
    draw_episodes,
    gains,
    score_features,
    split_images,
    summaries,
    timed,
)
from dnc_ext.report import report_page


def run_job(job: Job, say: Say) -> dict[str, Any] | None:
    """Does the job, writes its files, and returns the content of result.json.

    Training comes before both scores, so that a run that resumes it repeats nothing long. Under
    torchrun all ranks train. Rank 0 alone then scores and writes; the others return None.
    """
    outputs = job.check()
    check_classifier(job.classifier)
    with started(job, say) as (device, say):
        images = (
            load_images(job.data, labels=job.labels, layout=job.layout)
            if job.data
            else load_digits()
        )
        unlabeled, labeled = split_images(images, job.unlabeled)
        labeled.require_labels()
        try:
            episodes = draw_episodes(labeled)
        except InputError as error:
            raise InputError(
                f"with {len(unlabeled):,} of {len(images):,} images set aside by --unlabeled, "
                f"{error}; for smaller episodes, use dnc adapt and then dnc eval"
            ) from error
        adapted = adapt(job, unlabeled, device, say, needed_later=labeled)
        if not distributed.leads():
            return None

    result, size = adapted.result, adapted.size
    say(f"Scoring both models on {len(labeled):,} images of {len(labeled.classes)} classes")
    with timed(result["seconds"], "evaluate"):
        models = adapted.source.to(device), adapted.model
        features = [embed(model, labeled, size=size) for model in models]
        before, after = (score_features(each, episodes, job.classifier) for each in features)
    count, ways, queries = episodes["1-shot"].query.shape
    result["accuracy"] = {"source": summaries(before), "adapted": summaries(after)}
    result["gain"] = gains(before, after)
    result["images"] |= {"labeled": len(labeled), "classes": labeled.classes}
    result["evaluation"] = {
        "classifier": job.classifier,
        "episodes": count,
        "ways": ways,
        "queries": queries,
        "seed": episodes["1-shot"].seed,
    }
    outputs.begin()
    save_adapter(adapted.model, job.adapter_path)
    write_result(job.result_path, result)
    page = report_page(
        result,
        adapted.model,
        labeled,
        source_features=features[0],
        adapted_features=features[1],
        source_atoms=adapted.source_atoms,
    )
    write_atomically(job.report_path, page.encode())
    outputs.finish()
    return result
