import pytest

from scatr import cli, info
from scatr.ops import selftest


@pytest.mark.parametrize("op", selftest.CHECKS)
def test_each_op_passes(backend, op):
    assert selftest.problem_with(op, backend.device) is None


def test_info_names_the_build_and_every_op(capsys):
    info.main()
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert {"scatr", "python", "torch", "numpy", "CPU", "CUDA"} <= {line[0] for line in lines if line}
    assert all([op, "cpu", "ok"] in lines for op in selftest.CHECKS)


def test_info_fails_when_an_op_is_wrong(monkeypatch, capsys):
    case, to_bev, twin = selftest.CHECKS["to_bev"]
    monkeypatch.setitem(selftest.CHECKS, "to_bev", (case, lambda *args: to_bev(*args) * 1.01, twin))
    with pytest.raises(SystemExit, match="self-tests failed"):
        cli.run(info.main, [])
    assert "FAILED: Tensor-likes are not close" in capsys.readouterr().out
