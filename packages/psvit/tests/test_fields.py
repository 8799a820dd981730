"""Reading fields: their values, names, gaps, constants and borders."""

import pickle

import h5py
import numpy as np
import psvit_kit as kit
import pytest
import torch
import xarray

from psvit import InputError
from psvit.data.clips import Transform
from psvit.data.grids import Regridding
from psvit.data.settings import model_settings
from psvit.data.sources import find_clips, open_source

DATA = kit.weather()
VALUES = kit.channels(DATA)
NOISE = np.random.default_rng(0).normal(size=(3, 5, 8, 12)).astype(np.float32)
FILLED = {"t2m": {"_FillValue": -9999}}
PACKED = {"dtype": "int16", "scale_factor": 0.002, "add_offset": 288.0, "_FillValue": -32767}


def hdf5(path, arrays, attributes=()):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values
        for name, values in dict(attributes).items():
            (file[name] if name in file else file.create_group(name)).attrs.update(values)
    return path


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.nc", lambda path: DATA.to_netcdf(path, encoding={"t2m": PACKED})),
        ("a.h5", lambda path: DATA.to_netcdf(path, engine="h5netcdf", encoding=FILLED)),
        ("classic.nc", lambda path: DATA.to_netcdf(path, engine="scipy")),
        ("turned.nc", lambda path: DATA.transpose("lon", "time", "lat").to_netcdf(path)),
        ("rising.nc", lambda path: DATA.sortby("lat").to_netcdf(path)),
        ("noleap.nc", lambda path: DATA.convert_calendar("noleap").to_netcdf(path)),
        ("a.zarr", lambda path: DATA.to_zarr(path, encoding={"t2m": PACKED})),
        ("store", lambda path: DATA.to_zarr(path, zarr_format=2)),
    ],
)
def test_the_same_fields_however_xarray_stored_them(tmp_path, name, write):
    write(tmp_path / name)
    for clip in (kit.only(tmp_path), pickle.loads(pickle.dumps(kit.only(tmp_path / name)))):
        np.testing.assert_allclose(kit.read(clip), VALUES, atol=2e-3, rtol=0)
    assert model_settings([clip], {}) == {
        "channels": 2,
        "output": "linear",
        "fields": ("msl", "t2m"),
        "units": ("Pa", "K"),
        "constants": (),
        "actions": 0,
        "periodic": "x",
        "time_step": 21600,
        "extent": (80, -80, 10, 0, 337.5, 16),
        "masked": True,
    }


def test_members_are_clips_levels_are_channels_and_what_has_no_time_is_constant(caplog):
    cube = np.random.default_rng(0).normal(size=(5, 3, 2, 8, 12)).astype(np.float32)
    variables = {"t": (("time", "number", "level", "lat", "lon"), cube)}
    variables |= {"height": (("lat", "lon"), NOISE[0, 0]), "co2": ("time", np.ones(5))}
    data = xarray.Dataset(variables, {"level": [500.0, 850], "lon": np.arange(12.0)})
    clips = open_source(data.assign_coords(lat=-np.arange(8))).clips()
    np.testing.assert_array_equal([kit.read(clip) for clip in clips], cube.swapaxes(0, 1))
    np.testing.assert_array_equal(clips[2].constants(), NOISE[0, :1])
    found = clips[0].variables
    assert (found.names, found.constants, found.periodic) == (
        ("t_500", "t_850"),
        ("height",),
        "none",
    )
    assert "are not read: co2" in caplog.text


def test_no_clip_spans_a_gap_in_time(caplog):
    first, second = open_source(DATA.drop_isel(time=[5, 6])).clips()
    np.testing.assert_array_equal(kit.read(first), VALUES[:5])
    np.testing.assert_array_equal(kit.read(second), VALUES[7:])
    assert "read as 2 clips" in caplog.text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DATA.isel(time=[0, 1, 1, 2]), "must rise"),
        (DATA.isel(lat=0), r"no variable with time and two.*t2m\(time, lon\)"),
        (DATA.drop_vars("time").rename(time="sample"), "has no time among"),
        (DATA.drop_vars("lat").rename(lat="depth"), "needs a grid in two"),
    ],
)
def test_a_data_set_that_is_no_film_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        open_source(data)


def test_months_that_are_no_dates_and_groups_that_are_not_read(tmp_path, caplog):
    months = "time", np.arange(12.0), {"units": "months since 1960-01-01"}
    DATA.assign_coords(time=months).to_netcdf(tmp_path / "a.nc", engine="h5netcdf")
    DATA.to_netcdf(tmp_path / "a.nc", "a", group="analysis", engine="h5netcdf")
    np.testing.assert_array_equal(kit.read(kit.only(tmp_path)), VALUES)
    assert "these groups are not read: analysis" in caplog.text


def test_a_file_that_the_user_has_open_is_read(tmp_path):
    with h5py.File(hdf5(tmp_path / "a.h5", {"u": NOISE[0]})):
        np.testing.assert_array_equal(kit.read(kit.only(tmp_path))[:, 0], NOISE[0])


def test_a_cut_netcdf_file_is_named(tmp_path):
    DATA.to_netcdf(tmp_path / "whole.nc")
    (tmp_path / "cut.nc").write_bytes((tmp_path / "whole.nc").read_bytes()[:9000])
    with pytest.raises(InputError, match=r"cut\.nc"):
        find_clips(tmp_path / "cut.nc")


def test_plain_hdf5_is_unpacked_and_masked_as_cf_says(tmp_path):
    stored = np.arange(5 * 8 * 8, dtype=np.int16).reshape(5, 8, 8)
    attributes = {"scale_factor": 0.5, "add_offset": 200, "_FillValue": 7, "missing_value": [9, 11]}
    attributes["valid_range"] = np.array([2, 300], np.int16)
    path = hdf5(tmp_path / "a.h5", {"sst": stored}, {"sst": attributes})
    missing = np.isin(stored, [7, 9, 11]) | (stored < 2) | (stored > 300)
    expected = np.where(missing, np.nan, stored / 2 + 200)
    np.testing.assert_array_equal(kit.read(kit.only(path))[:, 0], expected)
    unwritten = xarray.DataArray(np.where(missing, 9.96921e36, expected), dims=("time", "y", "x"))
    np.testing.assert_array_equal(kit.read(kit.only(unwritten))[:, 0], expected)


@pytest.mark.parametrize(
    ("names", "clips", "fields"),
    [
        (["t500", "t850"], 1, ("t500", "t850")),
        (["u10", "v10"], 1, ("u10", "v10")),
        (["u0", "u1"], 2, ()),
        (["run_17", "run_40"], 2, ()),
        (["a/data", "b/data"], 2, ()),
        (["0/u", "0/v", "1/u", "1/v"], 2, ("u", "v")),
        (["test_u", "test_v", "train_u", "train_v"], 2, ("u", "v")),
    ],
)
def test_arrays_are_told_apart_as_fields_or_clips(tmp_path, names, clips, fields):
    arrays = {name: NOISE[0] + index for index, name in enumerate(names)}
    found = find_clips(hdf5(tmp_path / "a.h5", arrays)).clips()
    assert [clip.variables.names for clip in found] == [fields] * clips
    read = np.concatenate([kit.read(clip).swapaxes(0, 1) for clip in found])
    np.testing.assert_array_equal(read, list(arrays.values()))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"tensor": NOISE[0], "x-coordinate": np.ones(12), "t-coordinate": np.ones(9)}, "1-D"),
        ({"0/data": NOISE[0, ..., None], "0/grid/x": np.ones(12)}, "1-D"),
        (
            {"tensor": NOISE[:, :1], "x-coordinate": np.ones(8), "y-coordinate": np.ones(12)},
            "no time",
        ),
    ],
)
def test_pdebench_on_a_line_or_without_time_is_refused(tmp_path, arrays, message):
    with pytest.raises(InputError, match=message):
        find_clips(hdf5(tmp_path / "a.h5", arrays))


def test_samples_without_an_order_are_pointed_out(tmp_path, caplog):
    for frames, is_noted in ((VALUES[:, 0], False), (NOISE.reshape(15, 8, 12), True)):
        np.save(tmp_path / f"{is_noted}.npy", frames)
        find_clips(tmp_path / f"{is_noted}.npy")
        assert ("Is the first axis time?" in caplog.text) == is_noted


def test_the_wells_constant_fields_and_borders(tmp_path, caplog):
    arrays = {"t0_fields/pressure": NOISE, "t1_fields/velocity": np.stack([NOISE, -NOISE], -1)}
    arrays |= {
        "t0_fields/speed": NOISE[:, 0],
        "t0_fields/depth": NOISE[0, 0, :1],
        "scalars/Re": 9.0,
    }
    attributes = {
        "t0_fields/speed": {"time_varying": False, "sample_varying": True},
        "t0_fields/depth": {"time_varying": False, "sample_varying": False},
        "dimensions": {"spatial_dims": ["x", "y"]},
        "boundary_conditions/x_periodic": {"bc_type": "PERIODIC", "associated_dims": ["x"]},
        "boundary_conditions/y_wall": {"bc_type": "WALL", "associated_dims": ["y"]},
    }
    clips = find_clips(hdf5(tmp_path / "a.hdf5", arrays, attributes)).clips()
    found = model_settings(clips, {})
    assert found["fields"] == ("pressure", "velocity_0", "velocity_1")
    assert (found["constants"], found["periodic"]) == (("depth", "speed"), "y")
    np.testing.assert_array_equal(clips[2].constants(), [NOISE[0, 0, [0] * 8], NOISE[2, 0]])
    assert "are not read: scalars/Re." in caplog.text


def test_fields_go_to_a_model_by_name(caplog):
    transform = Transform.of(kit.field_model(fields=("t2m", "msl"), units=("degC", "Pa")).config)
    clip = kit.only(DATA.assign(aaa=DATA.msl * 2))
    transform.check([clip], may_drop_colour=False)
    np.testing.assert_array_equal(transform.read(clip, 0, 12)[:, :, :10], VALUES[:, ::-1])
    assert "does not take these fields: aaa." in caplog.text
    assert "t2m is in K, and the model learnt it in degC" in caplog.text
    with pytest.raises(
        InputError, match=r"has no field t2m, which the model takes\. It has msl, sst"
    ):
        transform.check([kit.only(DATA.rename(t2m="sst"))], may_drop_colour=False)


def test_a_model_without_masks_refuses_gaps():
    with pytest.raises(InputError, match="--set masked=true"):
        Transform.of(kit.field_model(masked=False).config).read(kit.only(DATA), 0, 2)


def test_a_periodic_side_is_resampled_across_its_seam_and_gaps_leak_nowhere():
    def wave(cells):
        return 9 + torch.cos(4 * torch.pi * (torch.arange(cells) + 0.5) / cells + 1).expand(
            1, 1, 6, -1
        )

    for periodic, is_close in (("x", True), ("none", False)):
        found = Regridding((6, 36), (8, 48), periodic, 8).to_model(wave(36))
        assert found[:, :, 6:].isnan().all()
        assert bool((found[:, :, :6] - wave(48)).abs().max() < 0.005) == is_close
    island = torch.full((1, 1, 32, 32), 7.0)
    island[..., 8:16, 8:24] = torch.nan
    found = Regridding((32, 32), (8, 8), "none", 8).to_model(island)
    torch.testing.assert_close(found, island[..., ::4, ::4], equal_nan=True)
