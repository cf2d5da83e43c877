"""Each head as a plain loop over queries and classes, written from its formula.

A map is (r, d). Only the parameters come from the head under test.
"""

import torch

from dnc_ext.fewshot import CTX, DSN, FRN, ProtoNet


def score(x, y):
    return ((x - y.mean(1)[:, None]) ** 2).mean(0)


def attend(block, scores):
    norm = block.norm
    hidden = (block.expand.weight @ scores - norm.running_mean) / (norm.running_var + 1e-5).sqrt()
    return 1 + torch.tanh(block.reduce.weight @ (hidden * norm.weight + norm.bias).clamp(min=0))


def weights(head, prototypes, query, way):
    tdm, parts = head.options["tdm"], []
    if tdm in (True, "support"):
        own = prototypes[way]
        others = [score(own, other) for j, other in enumerate(prototypes) if j != way]
        intra = attend(head.tdm.intra, score(own, own))
        parts.append(0.5 * intra + 0.5 * attend(head.tdm.inter, torch.stack(others).min(0).values))
    if tdm in (True, "query"):
        parts.append(attend(head.tdm.query, score(query, query)))
    return sum(parts) / len(parts) if parts else 1


def protonet(head, support, query, way):
    w = weights(head, support.mean(1), query, way)
    residual = query - support[way].mean(0)
    residual = residual.mean(0) if head.pool else residual
    return -head.gamma * ((residual * w) ** 2).sum() / residual.numel()


def frn(head, support, query, way):
    r, d = query.shape
    if head.rescale:
        support, query = support / d**0.5, query / d**0.5
    s = support[way].reshape(-1, d)
    ridge = len(s) / d * head.log_ridge.exp() + 1e-6
    hat = s.T @ torch.inverse(s @ s.T + ridge * torch.eye(len(s))) @ s
    residual = query - head.log_gain.exp() * query @ hat
    return -head.gamma * ((residual * weights(head, support.mean(1), query, way)) ** 2).sum() / r


def subspace(shots):
    z = shots.flatten(1)
    return z.mean(0), torch.linalg.svd(z - z.mean(0)).Vh[: len(z) - 1].T


def dsn(head, support, query, way):
    w = weights(head, support.mean(1), query, way)
    if head.affine:
        mean, basis = subspace(support[way])
        residual = (query.flatten() - mean) @ (torch.eye(len(mean)) - basis @ basis.T)
        return -(((residual.view_as(query) * w) ** 2).sum() + 1e-12).sqrt()
    x, z = query.mean(0), support[way].mean(1)
    residual = x - x @ z.T @ torch.inverse(z @ z.T + 0.01 * torch.eye(len(z)).double()) @ z
    return -head.gamma * ((residual * w) ** 2).sum() / len(x)


def ctx(head, support, query, way):
    u, v = head.project.weight.T.chunk(2, 1)
    aligned = []
    for s in support.flatten(1, 2):
        attention = torch.softmax(query @ u @ (s @ u).T / head.width**0.5, dim=1)
        aligned.append(attention @ s @ v)
    residual = (query @ v - aligned[way]) * weights(head, aligned, query @ v, way)
    return -head.gamma * (residual**2).sum() / len(query) / head.width


def logits(head, support, query):
    formula = {ProtoNet: protonet, FRN: frn, DSN: dsn, CTX: ctx}[type(head)]
    support, query = support.flatten(-2).mT, query.flatten(-2).mT
    rows = [[formula(head, support, one, way) for way in range(len(support))] for one in query]
    return torch.stack([torch.stack(row) for row in rows])
