"""The study of bench/ trains, scores and resumes."""

import timm
from safetensors.torch import save_file

from bench.study import running
from bench.study.__main__ import main
from bench.study.cases import Case, Folders


def test_the_study_resumes_and_compares_teachers(tmp_path, capsys, monkeypatch):
    model = timm.create_model("test_resnet", zero_init_last=False)
    save_file(model.state_dict(), tmp_path / "test_resnet.safetensors")
    words = f"{tmp_path} {tmp_path} --weights {tmp_path} --models test_resnet --sets digits"
    words += " --sizes 8 --pools 40 --seeds 0 --variants steps=2,skew=3"
    main(words.split())
    *_, row = capsys.readouterr().out.splitlines()
    assert row.startswith("| test_resnet | 8 | 40 | digits | steps=2,skew=3 | 1 | ")
    monkeypatch.delattr(running, "measure")
    main(words.split())
    assert capsys.readouterr().out.endswith(f"{row}\n")
    main([*words.split(), "--teachers"])
    assert "digits/steps=2,skew=3/0 | " in capsys.readouterr().out

    pool, test = Case("", 8, 40, "digits", "skew=3").images(Folders(tmp_path, tmp_path))
    assert ((pool.labels == 3).sum(), len(pool)) == (32, 40)
    assert not set(pool.names) & set(test.names)
