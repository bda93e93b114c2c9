import argparse
import collections
import pickle
import random
import zipfile

import numpy as np
import pytest
import torch

from seqdraft.errors import SeqdraftError
from seqdraft.export.readers.pickled import Inert, PickledTensor, read_pickle

formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def save(content, path, zipped=True, protocol=2):
    torch.save(content, path, _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
    return path


def tensors():
    base = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
    return collections.OrderedDict(
        plain=base,
        tied=base,
        transposed=base.T,
        window=base[1:5:2, 3:],
        half=base.half(),
        brain=base.bfloat16()[2:],
        parameter=torch.nn.Parameter(base * 2),
        scalar=torch.tensor(3.0),
        empty=torch.zeros(0, 3),
    )


@formats
@pytest.mark.parametrize("protocol", [2, 4])
def test_everything_comes_back(tmp_path, zipped, protocol):
    plain = [1, -2.5, "é", None, True, (), (1, (2,)), {3: 1 << 70}]
    content = {"steps": torch.arange(3), "model": tensors(), "args": argparse.Namespace(a=plain)}
    read = read_pickle(save(content, tmp_path / "a.pt", zipped, protocol))
    assert (read["args"].name, read["args"].state) == ("argparse.Namespace", {"a": plain})
    for name, tensor in content["model"].items():
        assert read["model"][name].shape == tensor.shape
        np.testing.assert_array_equal(read["model"][name].load(), tensor.detach().float().numpy(), strict=True)
    with pytest.raises(SeqdraftError, match="LongTensor"):
        read["steps"].load()


@formats
def test_a_pickles_code_is_not_run(tmp_path, zipped):
    marker = tmp_path / "ran"

    class Trap:
        def __reduce__(self):
            return exec, (f"open({str(marker)!r}, 'w').close()",)

    path = save({"trap": Trap()}, tmp_path / "a.pt", zipped)
    assert isinstance(read_pickle(path)["trap"], Inert)
    assert not marker.exists()
    torch.load(path, weights_only=False)
    assert marker.exists()  # so the trap was a real one


@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        ((0, (5,), (1,)), "outside its storage"),
        ((3, (2,), (1,)), "outside its storage"),
        ((0, (2, 2), (1 << 40, 1)), "outside its storage"),
        ((3, (2,), (-1,)), "not valid"),
        ((0, (1 << 20, 1 << 20), (0, 0)), "more elements"),
    ],
)
def test_a_tensor_stays_inside_its_storage(tmp_path, layout, reason):
    class View:
        def __reduce__(self):
            return torch._utils._rebuild_tensor_v2, (torch.zeros(4)._typed_storage(), *layout, False, {})

    with pytest.raises(SeqdraftError, match=reason):
        read_pickle(save(View(), tmp_path / "a.pt")).load()


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "is empty"),
        (b"<html>Quota exceeded</html>", "torch.save did not write it"),
        (pickle.dumps({"a": 1}), "torch.save did not write it"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x80\x04\x8e" + (1 << 50).to_bytes(8, "little"), "cannot be read"),
    ],
)
def test_other_files_are_named(tmp_path, data, reason):
    (tmp_path / "a.pt").write_bytes(data)
    with pytest.raises(SeqdraftError, match=reason):
        read_pickle(tmp_path / "a.pt")


def test_a_changed_weight_fails_its_checksum(tmp_path):
    path = save(torch.full((4,), 1.5), tmp_path / "a.pt")
    path.write_bytes(path.read_bytes().replace(np.float32(1.5).tobytes(), np.float32(2).tobytes(), 1))
    with pytest.raises(SeqdraftError, match="CRC"):
        read_pickle(path).load()


def test_a_deeply_nested_key_is_not_hashed(tmp_path):
    doubling = b"q\x00h\x00\x86" * 200  # t = (t, t), which would take 2**200 steps to hash
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", b"\x80\x02})" + doubling + b"K\x07s.")
    assert list(read_pickle(tmp_path / "a.pt").values()) == [7]


def mutate(data, rng):
    data, at = bytearray(data), rng.randrange(len(data))
    match rng.randrange(4):
        case 0:
            del data[at:]
        case 1:
            del data[at : at + rng.randint(1, 9)]
        case _:
            for _ in range(rng.randint(1, 4)):
                data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data)


@formats
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # pickletools, on a stray backslash
def test_damage_gives_a_clear_error(tmp_path, zipped):
    original, rng, refused = save(tensors(), tmp_path / "a.pt", zipped).read_bytes(), random.Random(0), 0
    for _ in range(200):
        (tmp_path / "b.pt").write_bytes(mutate(original, rng))
        try:
            content = read_pickle(tmp_path / "b.pt")
            for tensor in content.values() if isinstance(content, dict) else ():
                assert not isinstance(tensor, PickledTensor) or tensor.load().shape == tensor.shape
        except SeqdraftError:
            refused += 1
    assert refused > 100
