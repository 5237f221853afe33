"""Files that cannot be trusted, and paths that cannot be written."""

import hashlib
import os
import shutil
from typing import ClassVar

import h5py
import numpy as np
import pyarrow as pa
import pytest
from saved_fits import archive

import bayesimp as bi
from bayesimp.io.fit_file import container
from bayesimp.io.fit_file.arrow_stream import read_stream, write_stream

SAVED_PATH = archive.get_directory(container.FORMAT_VERSION) / "plain.nc"


@pytest.fixture
def path(tmp_path):
    return shutil.copyfile(SAVED_PATH, tmp_path / "fit.nc")


def edit_file(path, change, has_checksum=True):
    """Change the HDF5 content, and write a checksum to match as the format describes it."""
    path.write_bytes(path.read_bytes().rpartition(b"\nbayesimp sha256 ")[0])
    with h5py.File(path, "r+") as file:
        change(file)
    if has_checksum:
        body = path.read_bytes()
        path.write_bytes(body + f"\nbayesimp sha256 {hashlib.sha256(body).hexdigest()}\n".encode())


def edit_manifest(path, old, new):
    def replace_text(file):
        text = file["bayesimp/manifest"][:].tobytes().decode()
        assert old in text
        del file["bayesimp/manifest"]
        file["bayesimp/manifest"] = np.frombuffer(text.replace(old, new).encode(), np.uint8)

    edit_file(path, replace_text)


def test_the_checksum_is_as_documented(path):
    edit_file(path, lambda file: file.attrs.create("title", 1))
    assert str(bi.load(path)) == str(bi.load(SAVED_PATH))


def test_any_changed_byte_or_cut_is_noticed(path, rng):
    original = path.read_bytes()
    with h5py.File(path) as file:
        draws = [file[name].id.get_offset() + 9 for name in ("posterior/x", "draws/parameters")]
    for offset in [0, 8, 50, *draws, *rng.integers(len(original), size=100), *range(-90, 0)]:
        changed = bytearray(original)
        changed[offset] ^= 1
        for content in (changed, original[:offset]):
            path.write_bytes(content)
            with pytest.raises(bi.DataError, match=r"fit\.nc is damaged.*Restore"):
                bi.load(path)


def test_foreign_files(tmp_path):
    bi.load(SAVED_PATH).idata.to_netcdf(tmp_path / "arviz.nc")
    (tmp_path / "data.csv").write_text("x,y\n1,2\n")
    (tmp_path / "classic.nc").write_bytes(b"CDF\x01" + bytes(28))
    for name in ("arviz.nc", "data.csv", "classic.nc", "."):
        with pytest.raises(bi.DataError, match="not a fit that bayesimp saved"):
            bi.load(tmp_path / name)
    with pytest.raises(bi.DataError, match="No such file"):
        bi.load(tmp_path / "absent.nc")
    with pytest.raises(bi.DataError, match="path of a file"):
        bi.load(3)


@pytest.mark.parametrize("has_checksum", [True, False])
def test_a_newer_file(path, has_checksum):
    newer = container.FORMAT_VERSION + 1
    edit_file(path, lambda file: file.attrs.modify("bayesimp_format_version", newer), has_checksum)
    with pytest.raises(bi.DataError, match=f"format version {newer}.*Upgrade"):
        bi.load(path)


@pytest.mark.parametrize("method", ["group link", "link", "soft link", "raw", "virtual", "filter"])
@pytest.mark.parametrize("name", ["bayesimp/arrays", "draws/parameters"])
def test_nothing_outside_the_file_is_read(path, tmp_path, method, name):
    """Each of these would give a valid fit if it were followed."""
    other = str(shutil.copyfile(path, tmp_path / "other.nc"))
    group = name.partition("/")[0]

    def change(file):
        buffer = file[name][:]
        offset = file[name].id.get_offset()
        del file[group if method == "group link" else name]
        if method == "group link":
            file[group] = h5py.ExternalLink(other, group)
        elif method == "link":
            file[name] = h5py.ExternalLink(other, name)
        elif method == "soft link":
            file["out"] = h5py.ExternalLink(other, name)
            file[name] = h5py.SoftLink("/out")
        elif method == "raw":
            file.create_dataset(
                name, buffer.shape, buffer.dtype, external=[(other, offset, buffer.nbytes)]
            )
        elif method == "virtual":
            layout = h5py.VirtualLayout(buffer.shape, buffer.dtype)
            layout[:] = h5py.VirtualSource(other, name, buffer.shape)
            file.create_virtual_dataset(name, layout)
        else:
            file.create_dataset(name, data=buffer, compression="gzip")

    edit_file(path, change)
    with pytest.raises(bi.DataError, match=r"is a link|stored externally"):
        bi.load(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"array":"<f8"', '"array":"|O8"', "cannot have the type"),
        ('"type":"expression"', '"type":"eval"', "KeyError"),
        ('["tuple",1,2]', '["__import__","os"]', "KeyError"),
        ('"dtype":"object"', '"dtype":"builtins.eval"', "cannot have the type"),
        ('"variable":"draws/parameters"', '"variable":"draws/parameter"', "not an array of"),
        ('["zone","Europe/Paris"]', '"dateutil/./other.zone"', "not a time zone"),
        ('["zone","Europe/Paris"]', '["zone","../other.zone"]', "ValueError"),
        ('"stride":1', '"stride":2', "do not match its model"),
        ('"row_count":60', '"row_count":61', "differ in length"),
    ],
)
def test_an_invalid_manifest_is_rejected(path, old, new, message):
    edit_manifest(path, old, new)
    with pytest.raises(bi.DataError, match=f"damaged.*{message}"):
        bi.load(path)


def test_a_family_of_a_newer_version(path):
    edit_manifest(path, '"family":"gaussian"', '"family":"tweedie"')
    with pytest.raises(bi.DataError, match=r"'tweedie'.*Upgrade"):
        bi.load(path)


@pytest.mark.parametrize(("version", "key"), [(1, "centres"), (2, "centers")])
def test_draws_that_would_have_another_meaning_are_rejected(tmp_path, version, key):
    path = shutil.copyfile(archive.get_directory(version) / "grouped.nc", tmp_path / "fit.nc")
    edit_manifest(path, f'"{key}":[0.0,', f'"{key}":[0.5,')
    with pytest.raises(bi.DataError, match="do not give the estimates"):
        bi.load(path)


def test_format_1_marks_complete_cases_by_a_note(tmp_path):
    path = shutil.copyfile(archive.get_directory(1) / "grouped.nc", tmp_path / "fit.nc")
    assert not bi.load(path)._draws.joint.plan.is_complete_cases
    note = "These are the complete cases of another fit: 96 of 99 rows."
    edit_manifest(path, '],"copied_rows"', f',"{note}"],"copied_rows"')
    assert bi.load(path)._draws.joint.plan.is_complete_cases


class RecordingType(pa.ExtensionType):
    """An extension type of another library, which records each deserialization."""

    calls: ClassVar[list] = []

    def __init__(self):
        super().__init__(pa.int64(), "example.recording")

    def __arrow_ext_serialize__(self):
        return b"metadata"

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type, serialized):
        cls.calls.append(serialized)
        return cls()


@pytest.mark.parametrize("nesting", ["none", "list", "dictionary"])
def test_the_extension_type_of_another_library_is_not_deserialized(nesting):
    values = RecordingType().wrap_array(pa.array([4, 5]))
    if nesting == "list":
        values = pa.ListArray.from_arrays([0, 1, 2], values)
    elif nesting == "dictionary":
        values = pa.DictionaryArray.from_arrays([0, 1], values)
    stream = write_stream(pa.table({"x": values}))
    pa.register_extension_type(RecordingType())
    RecordingType.calls.clear()
    try:
        column = read_stream(stream)["x"]
    finally:
        pa.unregister_extension_type("example.recording")
    assert not RecordingType.calls
    assert np.ravel(column.to_pylist()).tolist() == [4, 5]


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize(("method", "name"), [("save", "old.nc"), ("export", "old.csv")])
def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch, failure, method, name):
    def fail(_):
        raise failure

    (tmp_path / name).write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(bi.DataError if isinstance(failure, OSError) else KeyboardInterrupt):
        getattr(bi.load(SAVED_PATH), method)(tmp_path / name, overwrite=True)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(name, "old")]


@pytest.mark.parametrize(
    ("method", "name"), [("save", "a.nc"), ("export", "a.csv"), ("report", "a.html")]
)
@pytest.mark.parametrize("text", ["", ".imp,.id,y\n0,1,2\n"])
def test_no_default_replaces_a_foreign_file(tmp_path, method, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(bi.DataError, match=r"exists.*overwrite=True"):
        getattr(bi.load(SAVED_PATH), method)(tmp_path / name)
    assert (tmp_path / name).read_text() == text


def test_saving_over_a_file_keeps_its_permissions_and_links(path, tmp_path):
    fit = bi.load(path)
    link = tmp_path / "link.nc"
    path.write_text("old")
    path.chmod(0o600)
    link.symlink_to(path)
    fit.save(link, overwrite=True)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert str(bi.load(path)) == str(fit)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent/fit.nc", "directory that exists"),
        (".", "is a directory"),
        ("data.CSV", "use export"),
        ("data.sav", "use export"),
    ],
)
def test_invalid_target_paths(tmp_path, name, message):
    with pytest.raises(bi.DataError, match=message):
        bi.load(SAVED_PATH).save(tmp_path / name)
    assert not list(tmp_path.iterdir())
