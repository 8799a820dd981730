"""Fields as archives hold them: bounds, valid ranges, other grids and steps, and many files."""

import pickle
from dataclasses import replace

import h5py
import numpy as np
import psvit_kit as kit
import pytest
import xarray

import psvit
from psvit import InputError
from psvit.data import alignment, values
from psvit.data.clips import Transform
from psvit.data.handles import close_files
from psvit.data.settings import model_settings, tuned_settings
from psvit.data.sources import open_source

DATA = kit.weather()
VALUES = kit.channels(DATA)
GLOBE = (80, -80, 10, 0, 337.5, 16)


def checked(source, **given):
    """The checks that `train` makes."""
    clips = open_source(source).clips()
    config = psvit.PSViTConfig(**model_settings(clips, given))
    values.check_values(clips, config)
    values.check_precision(clips, config)
    return clips[0]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Random weights, so that a cell in another place gets another prediction."""
    network = kit.field_model(VALUES, extent=GLOBE, periodic="x", constants=("height",))
    return kit.saved(tmp_path_factory.mktemp("globe") / "run", network)


HIGH = DATA.assign(height=DATA.msl[0].drop_vars("time"))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "corners"), [("lat_bnds", "two"), ("edges", "nv"), ("b", "two")])
def test_bounds_that_concat_gave_a_time_are_no_fields(run, name, corners):
    bounds = {name: (("time", "lat", corners), np.zeros((12, 10, 2)))}
    bounds["vertices_lat"] = ("time", "lat", "lon", "vertices"), np.zeros((12, 10, 16, 4))
    bounds["overturning"] = ("time", "basin", "lev", "lat"), np.zeros((12, 2, 3, 10))
    data = xarray.Dataset(bounds | {"crs": ("time", np.zeros(12))}).merge(HIGH)
    data.msl.attrs = {"grid_mapping": "crs"}
    np.testing.assert_array_equal(kit.read(kit.only(data)), VALUES)
    assert psvit.predict(run, data, steps=1).crs.shape == ()


@pytest.mark.parametrize("suffix", [".nc", ".h5"])
@pytest.mark.parametrize("scale", [0.0025, -0.0025])
def test_unsigned_data_has_unsigned_limits(tmp_path, caplog, suffix, scale):
    stored = np.linspace(0, 65000, 4 * 8 * 8).astype("u2").reshape(4, 8, 8)
    stored[:, 0] = 65533
    facts = {"_Unsigned": "true", "scale_factor": scale, "add_offset": 200.0}
    facts["valid_range"] = np.array([0, -6], "i2")
    if suffix == ".nc":
        data = xarray.Dataset({"cmi": (("time", "y", "x"), stored.view("i2"), facts)})
        data.to_netcdf(tmp_path / "a.nc")
    else:
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file.create_dataset("cmi", data=stored.view("i2")).attrs.update(facts)
    expected = np.where(stored > 65530, np.nan, 200 + scale * stored)
    np.testing.assert_allclose(kit.read(checked(tmp_path))[:, 0], expected, rtol=1e-6)
    assert "12.5% of a sample of cmi lies outside its valid range" in caplog.text


@pytest.mark.parametrize(
    ("limits", "shift"), [(np.array([7500, 32000], "i2"), 0), (np.array([150.0, 350]), -273.15)]
)
def test_limits_that_outlived_a_conversion_are_refused(limits, shift):
    data = DATA.assign(t2m=(DATA.t2m + shift).assign_attrs(valid_range=limits))
    with pytest.raises(InputError, match=r"100% of a sample of t2m.*Delete those attributes"):
        checked(data)
    checked(data, fields=["msl"])


def test_a_code_may_cover_most_of_a_field_and_limits_that_mask_nothing_go_unsaid(caplog):
    limited = DATA.t2m.assign_attrs(valid_max=350.0)
    checked(limited)
    assert not caplog.text
    checked(limited.copy(data=limited.where(DATA.lon > 260, 999)))
    assert "75% of a sample of t2m" in caplog.text


def test_a_field_with_no_value_is_refused_and_one_with_any_is_not(run):
    empty = HIGH.assign(t2m=DATA.t2m * np.nan)
    for job in (checked, lambda data: psvit.predict(run, data)):
        with pytest.raises(InputError, match="Every value of t2m in The xarray is missing"):
            job(empty)
    empty.t2m[7, 3, 3] = 280
    checked(empty)


@pytest.mark.parametrize("kind", ["xarray", "item", ".npy", ".h5", "constant"])
def test_a_change_that_float32_would_flatten_is_refused(tmp_path, kind):
    def source(frames):
        if kind == ".npy":
            np.save(tmp_path / "a.npy", frames)
        elif kind == ".h5":
            close_files()
            with h5py.File(tmp_path / "a.h5", "w") as file:
                file["p"] = frames
        held = {"xarray": DATA.msl.copy(data=frames), "item": [frames[:, None]]}
        held["constant"] = DATA.assign(p=(("lat", "lon"), frames[0]))
        return held.get(kind, tmp_path)

    wave = (VALUES[:, 0].astype(float) - 1e5) / 300
    with pytest.raises(InputError, match=r"at a size of 101325.*Subtract its mean"):
        checked(source(101325 + 0.01 * wave))
    for frames in (0.01 * wave, 101325 + 10 * wave, 101325.1 + 1e-10 * wave):
        checked(source(frames))


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.assign_coords(lon=(data.lon + 180) % 360 - 180).sortby("lon"),
        lambda data: data.roll(lon=3, roll_coords=True).sortby("lat"),
        lambda data: data.sortby("lon", ascending=False).roll(lon=3, roll_coords=True),
        lambda data: data.assign_coords(lat=data.lat.values).rename(lat="y").sortby("y"),
    ],
)
def test_the_same_grid_in_another_order_gets_the_same_prediction(run, change, caplog):
    expected = change(psvit.predict(run, HIGH, steps=1))
    xarray.testing.assert_equal(psvit.predict(run, change(HIGH), steps=1), expected)
    assert "another grid" not in caplog.text
    data = alignment.aligned(open_source(change(HIGH)), GLOBE)
    np.testing.assert_array_equal(kit.read(pickle.loads(pickle.dumps(data)).clips()[0]), VALUES)


def test_a_region_is_not_wrapped_round_and_another_grid_is_pointed_out(run, caplog):
    box, config = HIGH.assign_coords(lon=np.arange(16.0)), psvit.load(run).config
    for job in (psvit.predict, psvit.evaluate):
        with pytest.raises(InputError, match=r"16 columns from 0 to 15.*its east to its west"):
            job(run, box)
    tuned = replace(config, **tuned_settings(config, [kit.only(box)]))
    assert (tuned.periodic, tuned.extent) == ("none", (80, -80, 10, 0, 15, 16))
    alignment.check_grids([kit.only(box.assign_coords(lon=box.lon - 360))], tuned)
    assert "another grid" not in caplog.text
    for other, model in ((box.assign_coords(lon=box.lon + 9), tuned), (HIGH.thin(lat=3), config)):
        caplog.clear()
        alignment.check_grids([kit.only(other)], model)
        assert "lies on another grid" in caplog.text


@pytest.mark.parametrize(
    ("learnt", "step", "units", "is_noted"),
    [
        (0.01, 0.1, "", True),
        (0.01, 0.011, "", True),
        (0.01, 0.01, "", False),
        (0.01, 10, "ms", False),
        (21600, 6, "hours", False),
        (21600, 6, "days since 0", True),
        (28 * 86400, 1, "months since 1960-01-01", False),
    ],
)
def test_steps_in_time_that_are_numbers_are_compared(
    tmp_path, caplog, learnt, step, units, is_noted
):
    times = (step * np.arange(12)).astype("f4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["msl"], file["t2m"], file["t"] = DATA.msl, DATA.t2m, times
        file["t"].attrs["units"] = units
    transform = Transform.of(psvit.PSViTConfig(channels=2, output="linear", time_step=learnt))
    for source in (tmp_path, DATA.assign_coords(time=("time", times, {"units": units}))):
        caplog.clear()
        transform.check([kit.only(source)], may_drop_colour=False)
        assert ("apart in time" in caplog.text) == is_noted
    assert kit.only(DATA.drop_vars("time")).variables.time_step is None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("pattern", ["{}_{}.nc", "{}/{}.nc", "{}_{}.zarr"])
def test_a_file_for_each_variable_and_stretch_of_time(run, tmp_path, pattern):
    for name, start, stop in (("msl", 0, 5), ("msl", 5, 12), ("t2m", 0, 9), ("t2m", 9, 12)):
        (path := tmp_path / "in" / pattern.format(name, start)).parent.mkdir(
            exist_ok=True, parents=True
        )
        part = (
            HIGH[[name, "height"]]
            .isel(time=slice(start, stop))
            .assign_coords(level=len(name) + stop)
        )
        part.to_zarr(path) if path.suffix == ".zarr" else part.to_netcdf(path)
    clip = pickle.loads(pickle.dumps(kit.only(tmp_path / "in")))
    np.testing.assert_array_equal(kit.read(clip), VALUES)
    found = xarray.load_dataset(psvit.predict(run, tmp_path / "in", tmp_path / "new.nc", steps=2))
    xarray.testing.assert_equal(found.reset_coords(drop=True), psvit.predict(run, HIGH, steps=2))


@pytest.mark.slow
def test_variables_find_their_own_run_and_those_at_other_times_are_refused(tmp_path):
    for name in DATA:
        for number in (1, 2):
            (DATA[[name]] * number).to_netcdf(tmp_path / f"{name}_r{number}.nc")
    found = [kit.read(clip) for clip in open_source(tmp_path).clips()]
    np.testing.assert_array_equal(found, [VALUES, 2 * VALUES])
    DATA.msl[:5].rename("pr").to_netcdf(tmp_path / "pr.nc")
    with pytest.raises(InputError, match=r"pr\.nc has pr in 5 frames.*the same times"):
        open_source(tmp_path)


@pytest.mark.slow
def test_files_with_members_and_other_levels_come_back_with_their_own(tmp_path):
    (tmp_path / "in").mkdir()
    for name, level in (("msl", 500), ("t2m", 850)):
        part = DATA[[name]].expand_dims(plev=[level], number=[0, 1])
        part.assign_coords(height=level).to_netcdf(tmp_path / f"in/{name}.nc")
    run = kit.saved(tmp_path / "run", kit.field_model(fields=("msl_500", "t2m_850")))
    found = psvit.predict(run, tmp_path / "in", steps=1)
    np.testing.assert_allclose(found.t2m.sel(plev_t2m=850, number=1)[0], DATA.t2m[-1], rtol=1e-6)
    assert (found.msl.plev.item(), "height" in found.coords) == (500, False)
