import h5py
import pytest

from simdata import Simulator, check, generate


@pytest.mark.parametrize("array", ["frames", "positions"])
def test_a_flipped_byte_is_found(copy, array):
    with h5py.File(copy / "test-00000.h5") as file:
        chunk = file[array].id.get_chunk_info(1)
    data = bytearray((copy / "test-00000.h5").read_bytes())
    data[chunk.byte_offset + chunk.size // 2] ^= 0x55
    (copy / "test-00000.h5").write_bytes(data)
    assert "test-00000.h5 is damaged" in check(copy).broken[0]


def test_check_finds_overlap_strays_and_errors(tmp_path):
    simulator = Simulator("roller", frames=3, size=16, ranges={"gravity": 9, "start": 2})
    generate(simulator, tmp_path, clips=10, workers=1)
    with h5py.File(tmp_path / "val-00000.h5", "r+") as file:
        file["parameters/gravity"][0], file["errors/energy"][0] = 10, 0.5
    findings = " ".join(check(tmp_path).findings)
    assert "train and test share 1" in findings
    assert "gravity is outside 9:9 in 1 of the val clips" in findings
    assert "energy error is 0.5" in findings
