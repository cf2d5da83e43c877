import os

import joblib
import pytest
import threadpoolctl
import torch


@pytest.mark.parametrize(("setting", "expected"), [("", [2]), ("16", [])])
def test_a_quota_bounds_the_threads_unless_the_user_set_them(dnc, monkeypatch, setting, expected):
    asked = []
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(joblib, "cpu_count", lambda: 2)
    monkeypatch.setattr(threadpoolctl, "threadpool_limits", lambda limit: None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    monkeypatch.setattr(torch, "set_num_threads", asked.append)
    dnc("info")
    assert asked == expected
