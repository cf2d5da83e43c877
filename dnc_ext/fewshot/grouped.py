"""Episodes whose support and queries share no group, and the variance of their mean over groups."""

import numpy as np

TRIES = 200  # for one episode


def can_part(groups: np.ndarray, shots: int, queries: int) -> bool:
    """Whether some of these images' groups hold `shots` of them, and the others `queries`."""
    sums = 1  # bit n says that some groups have n images together
    for size in np.unique(groups, return_counts=True)[1].tolist():
        sums |= sums << size
    return bool((sums >> shots) % (1 << max(len(groups) - queries - shots + 1, 0)))


def draw_apart(
    members: list[np.ndarray],
    groups: np.ndarray,
    shots: int,
    queries: int,
    random: np.random.RandomState,
) -> np.ndarray | None:
    """(ways, shots + queries) from each way's `members`, or None if the groups allow no episode."""
    present, inverse = np.unique(groups[np.concatenate(members)], return_inverse=True)
    own = np.split(inverse, np.cumsum([len(each) for each in members])[:-1])
    counts = np.stack([np.bincount(each, minlength=len(present)) for each in own], 1)
    spare = counts.sum(0) - queries
    # First each way gets its shots. Then it gets more groups, so that the shots are of several.
    varied = np.minimum(shots, (counts > 0).sum(0) // 2)
    for _ in range(TRIES):
        supports = np.zeros(len(present), bool)
        images, sources = np.zeros((2, len(members)), np.int64)
        for least in np.zeros_like(varied), varied:
            for way in random.permutation(len(members)):
                for group in random.permutation(np.flatnonzero(counts[:, way])):
                    if images[way] >= shots and sources[way] >= least[way]:
                        break
                    if not supports[group] and (images + counts[group] <= spare).all():
                        supports[group] = True
                        images += counts[group]
                        sources += counts[group] > 0
        if (images >= shots).all():
            sides = [(rows, supports[each]) for rows, each in zip(members, own, strict=True)]
            support = [random.permutation(rows[side])[:shots] for rows, side in sides]
            query = [random.permutation(rows[~side])[:queries] for rows, side in sides]
            return np.concatenate([support, query], 1)
    return None


def margin_over_groups(
    hits: np.ndarray, support: np.ndarray, query: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> float:
    """Half the 95% interval of the mean of `hits`, over other draws of the groups.

    As for single images, it sums squared influences without each episode's own luck. A group's
    influence is the sum of its images', and few groups widen the interval as in Student's t.
    """
    from scipy.stats import t  # slow to import

    classes, sizes, length = labels[support[..., 0]], np.bincount(labels), groups.max() + 1
    visits = np.bincount(classes.ravel(), minlength=len(sizes))
    means = np.bincount(classes.ravel(), hits.mean(2).ravel(), len(sizes)) / visits.clip(1)
    own = (hits - means[classes][..., None]) / hits.size
    chances = np.bincount(support.ravel(), minlength=len(labels)) / visits.clip(1)[labels]
    first, second = np.zeros((2, length))
    for episode, ways in enumerate(classes):
        influence = -chances * np.isin(labels, ways)
        influence[support[episode]] += 1
        influence *= own[episode].sum()
        influence[query[episode]] += own[episode]
        summed = np.bincount(groups, influence, length)
        first += summed
        second += summed**2
    tested = np.bincount(groups[query].ravel()).astype(float)
    count = max(tested.sum() ** 2 / (tested**2).sum(), 2)  # of equal groups, to be as uncertain
    variance = max((first**2 - second).sum(), 0) * count / (count - 1)
    return float(t.ppf(0.975, count - 1) * variance**0.5)
