"""Whether TDM learns, and whether that carries over to new classes.

    python -m bench.tdm plantvillage

A ProtoNet trains on ResNet-18's frozen maps, for each of three draws of its training classes. It is
scored on other images of those classes, and on the other classes.
"""

import sys
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext import load_images
from dnc_ext.fewshot import ProtoNet
from dnc_ext.inference import embed_maps
from dnc_ext.models import load_backbone

SIZE, IMAGES, TRAINING_IMAGES = 128, 80, 50  # of each class
WAYS, SHOTS, QUERIES = 5, 5, 5
EPISODES, TEST_EPISODES, SPLITS = 600, 300, 3
TRAINING_SHARE = 2 / 3  # of the classes
ANSWERS = torch.arange(WAYS).repeat_interleave(QUERIES)


def episode(maps: Tensor, shots: int) -> tuple[Tensor, Tensor]:
    """Support and queries, from maps (classes, images, d, h, w)."""
    classes = torch.randperm(len(maps))[:WAYS, None]
    drawn = maps[classes, torch.rand(WAYS, maps.shape[1]).topk(shots + QUERIES).indices]
    return drawn[:, :shots], drawn[:, shots:].flatten(0, 1)


def trained(maps: Tensor) -> ProtoNet:
    head = ProtoNet(maps.shape[2], tdm=True)
    assert head.tdm
    head.tdm.neutralize()
    with torch.no_grad():
        head.gamma *= 2 / head(*episode(maps, SHOTS)).std(1).mean()
    optimizer = torch.optim.Adam(head.parameters(), 1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPISODES)
    for _ in range(EPISODES):
        optimizer.zero_grad()
        F.cross_entropy(head(*episode(maps, SHOTS)), ANSWERS).backward()
        optimizer.step()
        schedule.step()
    return head.eval()


@torch.no_grad()
def accuracy(head: ProtoNet, maps: Tensor, shots: int) -> float:
    torch.manual_seed(0)
    right = (head(*episode(maps, shots)).argmax(1) == ANSWERS for _ in range(TEST_EPISODES))
    return 100 * fmean(each.float().mean().item() for each in right)


def main(data: str) -> None:
    images = load_images(data).at_most(IMAGES)
    maps = embed_maps(load_backbone("resnet18"), images, size=SIZE, precision="auto")
    maps = maps[images.labeling.indices.argsort(stable=True)].unflatten(0, (-1, IMAGES))
    for split in range(SPLITS):
        torch.manual_seed(split)
        seen, new = torch.randperm(len(maps)).split(round(TRAINING_SHARE * len(maps)))
        heads = ProtoNet(maps.shape[2]), trained(maps[seen, :TRAINING_IMAGES])
        for title, test in ("training", maps[seen, TRAINING_IMAGES:]), ("new", maps[new]):
            plain, tdm = (" / ".join(f"{accuracy(h, test, k):.1f}" for k in (1, 5)) for h in heads)
            print(f"Split {split}, {title} classes: {plain}, and with TDM {tdm}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
