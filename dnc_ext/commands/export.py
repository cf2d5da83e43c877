"""`dnc export`."""

import logging
from dataclasses import asdict
from typing import Any

from dnc_ext.commands.shared.encoding import stored_classifier
from dnc_ext.commands.shared.outputs import Outputs
from dnc_ext.commands.shared.stages import ready_model, result_of
from dnc_ext.commands.shared.support import load_support
from dnc_ext.data import load_images
from dnc_ext.inference.classifier import support_classes
from dnc_ext.inference.export import MOST_VERIFIED, converted, sample
from dnc_ext.settings.everyday import Export
from dnc_ext.settings.groups import Encoding

log = logging.getLogger(__name__)


def execute(job: Export) -> dict[str, Any]:
    outputs = Outputs(job)
    support = load_support(job.support, job) if job.support else None
    verify = sample(load_images(job.verify), MOST_VERIFIED) if job.verify else None
    kind = "onnx" if job.out.suffix.lower() == ".onnx" else "timm"
    stored = job.classifier and stored_classifier(
        job.classifier, job.network, Encoding(no_cache=True)
    )
    model = stored.encoder.model if stored else ready_model(job.network)
    if job.skip_bad:
        support = support and support.readable(support.input_spec(model))
        taken = stored.encoder.spec if stored else model
        verify = verify and verify.readable((support or verify).input_spec(taken))
    count = len(stored.examples if stored else support or ())
    fitted = f", with a classifier for {count:,} labeled images" if count else ""
    log.info(f"Converting the model for {kind}{fitted}")
    write, found = converted(stored or model, job.out, support, int8=job.int8, verify=verify)
    if job.int8 and not verify:
        log.info("Verified on the support, whose classes are surest; --verify tries other images")
    with outputs.writing():
        write()
    return result_of(job, model) | {
        "kind": kind,
        "classes": stored.classes if stored else support and support_classes(support),
        "verified": {name: asdict(each) for name, each in found.items()},
        "skipped": sorted({path for part in (support, verify) if part for path in part.skipped}),
    }
