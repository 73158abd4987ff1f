import os
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.support import create_hazy_scene, run_cli
from unhaze import Dehazer, __version__, images
from unhaze.cli.console import ProgressBar
from unhaze.media.photo import PhotoHandler
from unhaze.model_resolver import resolve_model
from unhaze.options import MAX_PIXELS
from unhaze.storage import Location


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    Image.fromarray(create_hazy_scene()).save(tmp_path / "in/a [red]*.png")
    Image.fromarray(create_hazy_scene(seed=1)).save(tmp_path / "in/deep/b.JPG")
    return tmp_path / "in"


def read_files(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and ".unhaze" not in path.parts
    }


def test_outputs_mirror_the_tree_and_a_bad_file_fails_alone(photos, tmp_path, capsys):
    (photos / "[bold]\x1b.jpg").write_text("not a photo")
    (photos / "notes.txt").write_text("skipped")
    assert run_cli("dehaze", photos, "-o", tmp_path / "out") == 1
    assert set(read_files(tmp_path / "out")) == {"a [red]*.png", "deep/b.JPG"}
    (failure,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("failed")]
    assert "[bold]\\x1b.jpg: not an image" in failure


@pytest.mark.parametrize("through_link", [False, True])
def test_a_source_is_never_overwritten(photos, tmp_path, capsys, through_link):
    before = read_files(photos)
    (tmp_path / "link").symlink_to(photos)
    assert run_cli("dehaze", photos, "-o", tmp_path / "link" if through_link else photos) == 2
    assert "would be overwritten" in capsys.readouterr().err
    assert read_files(photos) == before


def test_two_sources_never_share_an_output(photos, tmp_path, capsys):
    Image.fromarray(create_hazy_scene()).save(tmp_path / "b.JPG")
    assert run_cli("dehaze", photos / "deep", tmp_path / "b.JPG", "-o", tmp_path / "out") == 2
    assert "would both be written" in capsys.readouterr().err


def test_a_destination_inside_the_source_is_not_read_back(photos):
    for _ in range(2):
        assert run_cli("dehaze", photos, "-o", photos / "out") == 0
    assert len(read_files(photos / "out")) == 2


@pytest.mark.parametrize("render", ["transfer", "decode"])
def test_each_steps_picture_and_mask_can_be_saved(photos, tmp_path, render):
    options = ["--steps", 3, "--save-steps", "--render", render]
    assert run_cli("dehaze", photos / "a [red]*.png", "-o", tmp_path / "out", *options) == 0
    steps = tmp_path / "out/a [red]*.png.steps"
    open_fractions = [np.mean(Image.open(steps / f"0{step}-mask.png")) for step in (1, 2, 3)]
    assert 255 == open_fractions[0] > open_fractions[1] > open_fractions[2]
    assert np.array_equal(Image.open(steps / "03.png"), Image.open(tmp_path / "out/a [red]*.png"))


def test_files_are_read_by_content_and_sidecars_are_skipped(photos, tmp_path, capsys):
    Image.fromarray(create_hazy_scene()).save(photos / "really a png.JpG", "png")
    for name in ("Thumbs.db", ".DS_Store", "._b.JPG", "deep/b.JPG.xmp"):
        (photos / name).write_bytes(b"\0\5\26\7")
    assert run_cli("dehaze", photos, "-o", tmp_path / "out") == 0
    assert len(read_files(tmp_path / "out")) == 3
    assert Image.open(tmp_path / "out/really a png.JpG").format == "PNG"
    assert "failed" not in capsys.readouterr().err


def test_raw_and_oversized_photos_fail_alone_with_their_cause(photos, tmp_path, capsys):
    (photos / "c.CR3").write_bytes(b"\0\0\0\x18ftypcrx " + bytes(99))
    Image.fromarray(create_hazy_scene(200, 300)).save(photos / "large.png")
    assert run_cli("dehaze", photos, "-o", tmp_path / "out", "--max-pixels", 20_000) == 1
    errors = capsys.readouterr().err
    assert "c.CR3: camera RAW" in errors
    assert "large.png: 300 x 200 is 60,000 pixels, over the limit of 20,000" in errors
    assert len(read_files(tmp_path / "out")) == 2


def test_a_conversion_gives_each_photo_its_own_name_and_notes_what_it_drops(photos, tmp_path, capsys):
    Image.fromarray(create_hazy_scene()[..., 0].astype(np.uint16) * 257).save(photos / "deep/b.png")
    assert (
        run_cli("dehaze", photos / "deep", "-o", tmp_path / "out", "--format", "WEBP", "--quality", 80) == 0
    )
    assert set(read_files(tmp_path / "out")) == {"b.JPG.webp", "b.png.webp"}
    assert Image.open(tmp_path / "out/b.JPG.webp").format == "WEBP"
    assert "b.png: not kept in webp: bit depth" in capsys.readouterr().err


def test_bad_options_stop_the_job_before_it_starts(photos, tmp_path, capsys):
    assert run_cli("dehaze", photos, "-o", tmp_path / "out", "--format", "gif") == 2
    assert run_cli("dehaze", photos, "-o", photos / "deep/b.JPG") == 2
    errors = capsys.readouterr().err
    assert "format must be one of" in errors
    assert "must be a directory" in errors


def test_a_clear_photo_is_copied_unless_an_option_changes_its_file(tmp_path, capsys):
    Image.fromarray(create_hazy_scene()).save(source := tmp_path / "a.jpg", comment="a secret")
    for options, copied in [([], True), (["--format", "jpg"], True), (["--strip-metadata"], False)]:
        assert run_cli("dehaze", source, "-o", tmp_path / "out", "--strength", 0, *options) == 0
        result = (tmp_path / "out/a.jpg").read_bytes()
        assert (result == source.read_bytes()) == (b"a secret" in result) == copied
        assert "1 clear" in capsys.readouterr().out


def test_compare_shows_the_source_beside_its_result(photos, tmp_path):
    assert run_cli("dehaze", photos / "deep", "-o", tmp_path / "out", "--compare") == 0
    pair = np.asarray(Image.open(tmp_path / "out/b.JPG.compare.jpg"), float)
    assert np.abs(pair[:, :128] - Image.open(photos / "deep/b.JPG")).mean() < 4
    assert np.abs(pair[:, -128:] - Image.open(tmp_path / "out/b.JPG")).mean() < 6


def test_a_comparison_never_replaces_another_photos_result(photos, tmp_path, capsys):
    Image.fromarray(create_hazy_scene()).save(photos / "deep/b.JPG.compare.jpg")
    assert run_cli("dehaze", photos, "-o", tmp_path / "out", "--compare") == 2
    assert "would both be written" in capsys.readouterr().err


def test_the_core_runs_without_the_platforms_packages(photos, clear_photos, tmp_path):
    # Not pydantic, which typer itself imports. The import contracts keep it out of the core.
    blocked = [
        "ray",
        "mlflow",
        "fastapi",
        "s3fs",
        "pyvips",
        "rasterio",
        "simplejpeg",
        "tifftools",
        "pillow_heif",
        "transformers",
    ]
    script = f"import sys; sys.modules.update(dict.fromkeys({blocked})); from unhaze.cli import main; main()"
    for command in [
        ["train", "ipc", "--local", "--preset", "tiny", "--data", clear_photos, "--out", tmp_path / "run"],
        ["dehaze", photos / "deep", "-o", tmp_path / "out", "--model", tmp_path / "run/model"],
    ]:
        subprocess.run(
            [sys.executable, "-c", script, *command], check=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
        )
    assert Image.open(tmp_path / "out/b.JPG").size == (128, 96)


def test_help_imports_nothing_heavy():
    script = "import sys, unhaze.cli; assert not {'torch', 'ray', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_model_of_the_wrong_family_is_refused_by_the_name_given(tmp_path, capsys):
    (tmp_path / "a.jpg").write_bytes(images.encode_pixels(create_hazy_scene(), "jpeg"))
    assert run_cli("dehaze", tmp_path / "a.jpg", "-o", tmp_path / "out", "--model", "depth") == 2
    assert capsys.readouterr().err == "error: depth is a depth model, which does not dehaze\n"


def test_the_commands_have_the_librarys_pixel_limit():
    assert MAX_PIXELS == images.MAX_PIXELS


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-o", "clear.jpg"], "must be a directory, not clear.jpg"),
        (["-o", ""], "a path is empty"),
        (["-o", "a.jpg/below"], "a.jpg is a file"),
        (["-o", "out", "--device", "gpu"], "device must be auto, cpu, cuda or cuda:N"),
        (["-o", "out", "--model", "selfpromer", "--save-steps"], "only IPC models"),
    ],
)
def test_an_invalid_argument_is_named_and_nothing_is_written(tmp_path, monkeypatch, capsys, options, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jpg").write_bytes(images.encode_pixels(create_hazy_scene(), "jpeg"))
    assert run_cli("dehaze", "a.jpg", *options) == 2
    assert cause in capsys.readouterr().err
    assert os.listdir() == ["a.jpg"]


def test_the_version_is_shown(capsys):
    assert run_cli("--version") == 0
    assert capsys.readouterr().out == f"unhaze {__version__}\n"


def test_clear_photos_are_named_and_force_corrects_them(photos, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("unhaze.inference.adjustments.MIN_MEAN_CHANGE", 1)
    command = ["dehaze", photos / "deep", "-o", tmp_path / "out", "--model", "ipc-fast"]
    assert run_cli(*command) == 0
    output = capsys.readouterr()
    assert f"clear: {photos}/deep/b.JPG" in output.err
    assert "--force" in output.out
    assert read_files(tmp_path / "out") == read_files(photos / "deep")
    assert run_cli(*command, "--force") == 0
    assert "1 done" in capsys.readouterr().out
    assert read_files(tmp_path / "out") != read_files(photos / "deep")


@pytest.mark.parametrize(
    ("command", "options", "name"),
    [
        ("dehaze", [], "b.JPG"),
        ("dehaze", ["--compare"], "b.JPG.compare.jpg"),
        ("dehaze", ["--save-steps"], "b.JPG.steps/01-mask.png"),
        ("depth", [], "b.JPG.png"),
    ],
)
@pytest.mark.parametrize("is_edited_result", [False, True], ids=["foreign", "edited"])
def test_a_file_that_unhaze_did_not_write_is_replaced_only_with_overwrite(
    photos, tmp_path, capsys, command, options, name, is_edited_result
):
    arguments = [command, photos, "-o", tmp_path / "out", *options]
    if is_edited_result:
        assert run_cli(*arguments) == 0
    (file := tmp_path / "out/deep" / name).parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(b"the user's own")
    assert run_cli(*arguments) == 1
    assert file.read_bytes() == b"the user's own"
    assert re.search(f"{re.escape(str(file))}.*--overwrite", capsys.readouterr().err)
    assert list(tmp_path.glob("out/a*.png"))
    assert run_cli(*arguments, "--overwrite") == 0
    assert images.decode(file.read_bytes()).pixels.size


def test_overwrite_spares_originals_in_a_destination_below_the_source(photos):
    Image.fromarray(create_hazy_scene(seed=2)).save(photos / "b.JPG")
    original = (photos / "deep/b.JPG").read_bytes()
    assert run_cli("dehaze", photos, "-o", photos / "deep", "--overwrite") == 1
    assert (photos / "deep/b.JPG").read_bytes() == original


def test_a_rerun_processes_only_what_has_changed(photos, tmp_path, capsys):
    def run_dehaze(*options):
        assert run_cli("dehaze", photos, "-o", tmp_path / "out", "--force", *options) == 0
        return capsys.readouterr().out.partition(";")[0]

    assert run_dehaze() == "2 done"
    assert run_dehaze("--max-pixels", 10**6) == "2 up to date"
    Image.fromarray(create_hazy_scene(seed=5)).save(photos / "deep/b.JPG")
    assert run_dehaze() == "1 up to date, 1 done"
    (tmp_path / "out/a [red]*.png").unlink()
    assert run_dehaze() == "1 done, 1 up to date"
    assert run_dehaze("--strength", 0.7) == "2 done"
    assert run_dehaze("--strength", 0.7, "--set", "working_size=512") == "2 done"


def test_earlier_results_and_system_directories_are_not_sources(photos):
    (photos / "$RECYCLE.BIN").mkdir()
    Image.fromarray(create_hazy_scene()).save(photos / "$RECYCLE.BIN/old.png")
    Dehazer()(photos / "deep/b.JPG")
    for name in ("first", "second"):
        assert run_cli("dehaze", photos, "-o", photos / name) == 0
    assert set(read_files(photos / "second")) == {"a [red]*.png", "deep/b.JPG"}


def test_an_unreadable_subdirectory_is_one_failure(photos, tmp_path, capsys, monkeypatch):
    def deny_access(function):
        def list_directory(path):
            if str(path).endswith("deep"):
                raise PermissionError(13, "Permission denied")
            return function(path)

        return list_directory

    with monkeypatch.context() as patch:  # root may read a directory of any mode
        patch.setattr(os, "scandir", deny_access(os.scandir))
        patch.setattr(os, "listdir", deny_access(os.listdir))
        assert run_cli("dehaze", photos, "-o", tmp_path / "out") == 1
    assert re.search(r"failed: .*/deep/?: .*Permission denied", capsys.readouterr().err)
    assert set(read_files(tmp_path / "out")) == {"a [red]*.png"}


def test_a_handlers_progress_reaches_the_bar(photos, tmp_path, monkeypatch):
    class PartwiseHandler(PhotoHandler):
        def dehaze_file(self, engine, task):
            task.on_progress(0.25)
            return super().dehaze_file(engine, task)

    updates = []
    monkeypatch.setattr("unhaze.media.process.HANDLERS", [PartwiseHandler()])
    monkeypatch.setattr(ProgressBar, "update", lambda _, done, note="": updates.append((done, note)))
    assert run_cli("dehaze", photos / "deep", "-o", tmp_path / "out") == 0
    assert updates == [(0, "b.JPG 25%"), (1, "")]


def test_convert_keeps_a_model_that_it_did_not_write(tmp_path, capsys):
    resolve_model("depth").write(Location.parse(tmp_path))
    assert run_cli("convert", tmp_path / "predictor.pth", tmp_path / "critic.pth", "-o", tmp_path) == 2
    assert re.search("model.safetensors.*--overwrite", capsys.readouterr().err)
    assert resolve_model(tmp_path) == resolve_model("depth")
