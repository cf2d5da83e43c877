"""The study of bench/ trains, scores and resumes."""

from functools import partial

import timm
from safetensors.torch import save_file

from bench.study import running, tables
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


def test_the_summary_has_the_least_gain_and_the_cost_of_judging():
    def records(*seeds):
        return [{"centroid": shots} for shots in seeds]

    birds, dtd = (partial(Case, "net", 64, 250, data) for data in ("birds", "dtd"))
    done = {
        birds().source: records([50, 70]),
        birds(): records([52, 68], [56, 70]),
        birds("far=0"): records([57, 69]),
        birds("far=1"): records([40, 71]),
        dtd().source: records([60, 80]),
        dtd(): records([62, 85]),
        dtd("far=0"): records([60, 80]),
    }
    row = "| net | 64 | 250 | 2 | 3.0 / 2.0 | 2.0 / -1.0 | {} |"
    assert tables.summary(done, "centroid").endswith(row.format(""))
    done[dtd("far=1")] = records([61, 85])
    assert tables.summary(done, "centroid").endswith(row.format("1.0 / 1.0"))
