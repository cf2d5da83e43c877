"""Builds every library side by side, and says what machine this is."""

import sys

from dnc_ext.ops import native
from dnc_ext.ops.build import targets
from dnc_ext.ops.conv import card
from dnc_ext.ops.status import status

if __name__ == "__main__":
    failures = native.prepare(["cpu", "cuda", *targets.convolution_libraries().values()])
    report = status()
    versions = [f"{name} {report['setup'][name]}" for name in ("dnc_ext", "torch", "python")]
    print(report["cuda"]["device"], f"driver {card.driver()}", *versions, sep=", ")
    sys.exit("\n".join(failures.values()) or None)
