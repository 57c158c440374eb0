import contextlib
import ctypes.util
import os
import resource
import subprocess
import sys

import imageio_ffmpeg
import numpy as np
import psutil
import pytest
from tiny import Counter, Idle

import foresail
from foresail import RunError, UsageError
from foresail.reporting.video import open_video_writer


class Rendered(Counter):
    def render(self):
        return np.full((5, 7, 3), 50 * self.time, np.uint8)


@pytest.fixture(scope="module")
def policy():
    return foresail.train(Idle(), Rendered, 1).policy


@pytest.mark.parametrize(
    ("env", "suffix"),
    [("Pendulum-v1", "mp4"), ("foresail/PuckPush-v0", "gif"), ("ALE/Pong-v5", "mp4")],
)
def test_frames_change_over_an_episode(env, suffix, tmp_path):
    class ConstantAction(Idle):
        def act(self, *arguments):
            action, *rest = super().act(*arguments)
            return action + 1, *rest

    policy = foresail.train(ConstantAction(), env, 1, max_episode_steps=20, eval_every=0).policy
    _, *frames = imageio_ffmpeg.read_frames(str(foresail.video(policy, tmp_path / f"a.{suffix}")))
    assert len(frames) >= 10 and frames[0] != frames[-1]


def test_an_environment_that_cannot_render_raises(policy, tmp_path):
    with pytest.raises(UsageError, match="no picture"):
        foresail.video(policy, tmp_path / "a.mp4", Counter)
    assert not list(tmp_path.iterdir())


def test_mujoco_renders_without_a_display_or_names_the_package(tmp_path, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    foresail.train(
        foresail.Reinforce(), "Hopper-v5", 1, max_episode_steps=3, out=tmp_path, eval_every=0
    )
    if ctypes.util.find_library("OSMesa"):
        subprocess.run([sys.executable, "-m", "foresail", "video", tmp_path], check=True)
        assert len(list(imageio_ffmpeg.read_frames(str(tmp_path / "policy.mp4")))) == 1 + 4
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: None)
    monkeypatch.setattr(sys, "platform", "linux")
    with pytest.raises(UsageError, match="libosmesa6"):
        foresail.video(tmp_path, tmp_path / "b.mp4")


def test_odd_dimensions_are_padded_and_out_ignores_chdir(policy, tmp_path, monkeypatch, capfd):
    def make_env():
        assert os.environ["SDL_AUDIODRIVER"] == "dummy"
        os.chdir(tmp_path / "simulator")
        return Rendered()

    (tmp_path / "simulator").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SDL_AUDIODRIVER", raising=False)
    foresail.video(policy, "a.mp4", make_env)
    assert next(imageio_ffmpeg.read_frames(str(tmp_path / "a.mp4")))["size"] == (8, 6)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("suffix", ["mp4", "gif"])
def test_a_failed_write_keeps_the_old_file(suffix, policy, tmp_path):
    (path := tmp_path / f"a.{suffix}").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(RunError, match="Cannot write"), contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
        foresail.video(policy, path, Rendered)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"
    with pytest.raises(RunError, match=r"^Cannot write [^\n]*$"):
        foresail.video(policy, path / path.name, Rendered)


def test_the_gif_encoder_does_not_retain_frames(tmp_path):
    frame, previous, sizes = np.zeros((200, 200, 3), np.uint8), psutil.Process().children(), []
    with open_video_writer(tmp_path / "a.gif", 30) as write_frame:
        for _ in range(2):
            for _ in range(200):
                write_frame(frame)
            (encoder,) = set(psutil.Process().children()) - set(previous)
            sizes.append(encoder.memory_info().rss)
    assert sizes[1] - sizes[0] < 100 * frame.nbytes
