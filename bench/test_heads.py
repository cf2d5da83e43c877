"""Each head's batched evaluation on cached maps, against that head called episode by episode."""

import pytest
import torch
import torch.nn.functional as F

from dnc_ext.fewshot import sample_episodes, score_head
from dnc_ext.fewshot.heads import HEADS

CLASSES = [str(label) for label in range(10)]
IMAGES = 2000  # as the test classes of Pets
# The slow heads get fewer episodes, and fewer images, so that each still occurs in several.
FEWER_IMAGES = 250
EPISODES = {
    ("protonet", True): 200,
    ("dsn", False): 500,
    ("dsn", True): 200,
    ("ctx", False): 20,
    ("ctx", True): 20,
    ("frn", False): 50,
    ("frn", True): 50,
}


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


def runners(name, tdm, count, images, device):
    """5 ways, 5 shots and 16 queries a class, on maps of Conv-4's shape, 64×5×5."""
    torch.manual_seed(0)
    labels = torch.arange(images) % len(CLASSES)
    maps = 0.2 * torch.randn(len(CLASSES), 64, 5, 5)[labels] + torch.randn(len(labels), 64, 5, 5)
    maps = F.relu(maps).to(device, memory_format=torch.channels_last)
    episodes = sample_episodes(labels, CLASSES, 5, queries=16, episodes=count)
    head = HEADS[name](64, tdm).to(device).eval()
    rows, truth = maps.permute(0, 2, 3, 1), torch.arange(5, device=device).repeat_interleave(16)

    def gather(positions):
        found = rows.index_select(0, positions.flatten()).unflatten(0, positions.shape)
        return found.movedim(-1, -3)

    @torch.no_grad()
    def loop():
        pairs = zip(episodes.support.to(device), episodes.query.flatten(1).to(device), strict=True)
        guesses = torch.stack([head(gather(s), gather(q)).argmax(1) for s, q in pairs])
        return 100 * (guesses == truth).double().mean(1).cpu()

    def batched():
        return torch.tensor(score_head(head, maps, episodes).accuracies)

    differences = (batched() - loop()).abs()
    assert differences.max() < 1.3  # one query, on a tie
    assert differences.mean() < 0.01
    return {"batched": batched, "loop": loop}


def test_protonet(race, device):
    table = f"ProtoNet on the {device}"
    both = runners("protonet", False, 10_000, IMAGES, device)
    race(table, "10,000 episodes", both, ours="batched", peer="loop", ratio=5, rounds=1)


@pytest.mark.parametrize(("name", "tdm"), EPISODES)
def test_no_head_is_slower(race, device, name, tdm):
    count = EPISODES[name, tdm]
    table = f"{HEADS[name].__name__}{' with TDM' * tdm} on the {device}"
    both = runners(name, tdm, count, FEWER_IMAGES, device)
    race(table, f"{count:,} episodes", both, ours="batched", peer="loop", each=1, rounds=5)
