"""A policy's episodes as MP4 or GIF, with no display."""

import contextlib
import ctypes.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import imageio_ffmpeg
import numpy as np

from foresail.backend.runtime import FlatPyTree, take
from foresail.core.errors import UsageError
from foresail.core.settings import PositiveInt, validate_value
from foresail.core.timestep import TimeStep
from foresail.envs.factory import EnvFactory
from foresail.envs.jax_vector import JaxVector
from foresail.envs.vector import EnvList, Vector
from foresail.evaluation.evaluator import Evaluator
from foresail.evaluation.run_env import get_source_env, open_run_env
from foresail.runs.files import write_atomically
from foresail.runs.options import Seed
from foresail.runs.policy import Policy
from foresail.runs.run import PolicySource, RunPath, get_policy

_FILTERS = {
    # H.264 needs an even width and height.
    ".mp4": "pad=ceil(iw/2)*2:ceil(ih/2)*2,format=yuv420p",
    # Viewers slow down a GIF of more than 50 frames a second. Each frame has its own palette,
    # since ffmpeg would keep all frames in memory to compute a global one.
    ".gif": "fps='min(source_fps,50)',split[a][b];[a]palettegen=stats_mode=single[p];"
    "[b][p]paletteuse=new=1",
}


def video(
    policy: PolicySource,
    out: RunPath = "policy.mp4",
    env: object = None,
    *,
    episodes: int = 1,
    seed: int = 0,
) -> Path:
    """Record a policy or a run directory's. A Gymnasium environment must render `rgb_array`."""
    out = Path(out).absolute()  # The environment may change the working directory.
    if out.suffix.lower() not in _FILTERS:
        raise UsageError(f"out must end in .mp4 or .gif; got {out}.")
    episodes = validate_value("episodes", episodes, PositiveInt)
    seed = validate_value("seed", seed, Seed)
    has_opengl = _select_opengl_backend()
    # Otherwise pygame's SDL probes for a sound card and a display, and prints errors.
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if sys.platform == "linux" and not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    env, policy = get_source_env(policy, env)[0], get_policy(policy)
    with _open_rendering_env(policy, env) as factory:
        if not has_opengl and hasattr(getattr(factory.first, "unwrapped", None), "mujoco_renderer"):
            raise UsageError(
                "MuJoCo needs an off-screen OpenGL library on a machine with no display. Install "
                "OSMesa: apt install libosmesa6 (Debian, Ubuntu) or dnf install mesa-libOSMesa."
            )
        evaluator = Evaluator(policy.run_config, factory, episodes, seed, max_env_count=1)
        frame_rate = getattr(factory.first, "metadata", {}).get("render_fps") or 15
        frame_rate /= policy.action_repeat

        def record_episodes(path: Path) -> None:
            with open_video_writer(path, frame_rate) as write_frame:
                evaluator(
                    FlatPyTree.of(policy.parameters),
                    lambda timestep: write_frame(_render_frame(evaluator.vector, timestep)),
                )

        write_atomically(out, record_episodes)
    return out


def _select_opengl_backend() -> bool:
    """Return whether one exists. MuJoCo selects it at import, and its default needs a display."""
    if sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("MUJOCO_GL"):
        return True
    for library in ("OSMesa", "EGL"):
        if ctypes.util.find_library(library):
            os.environ["MUJOCO_GL"] = library.lower()
            return True
    return False


def _open_rendering_env(policy: Policy, env: object) -> EnvFactory:
    run_config = policy.run_config
    is_instance = not (env is None or callable(env) or isinstance(env, str | os.PathLike))
    if run_config.spec.compiled or run_config.spec.stacked_frames or is_instance:
        return open_run_env(run_config, env)
    try:
        return open_run_env(run_config, env, {"render_mode": "rgb_array"})
    except UsageError as error:
        if "render_mode" not in str(error):
            raise
    return open_run_env(run_config, env)  # It may render without accepting render_mode.


def _render_frame(vector: Vector, timestep: TimeStep) -> np.ndarray:
    frame: object = None
    with contextlib.suppress(NotImplementedError):
        if isinstance(vector, JaxVector):
            frame = vector.env.render(take(vector.state.current.state, 0))
        elif isinstance(vector, EnvList):
            frame = vector.envs[0].render()
        elif vector.spec.stacked_frames:
            image = timestep.observation["observation"][0, -1].repeat(4, axis=0).repeat(4, axis=1)
            frame = np.broadcast_to(np.atleast_3d(image), (*image.shape[:2], 3))
    if (pixels := np.asarray(frame)).shape[2:] != (3,):
        raise UsageError(
            "The environment renders no picture. It needs the keyword render_mode='rgb_array', "
            "and a render() that returns a uint8 array of shape (height, width, 3)."
        )
    return pixels.astype(np.uint8, copy=False)


@contextlib.contextmanager
def open_video_writer(path: Path, frame_rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends a frame. Raise `OSError` if ffmpeg fails.

    imageio's writer is not used, because it ignores ffmpeg's exit status.
    """
    # Otherwise locating ffmpeg runs Python in a fork, which can deadlock on JAX's threads.
    os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")
    encoder: subprocess.Popen[bytes] | None = None

    def write_frame(frame: np.ndarray) -> None:
        nonlocal encoder
        if encoder is None:  # The first frame gives the size.
            command = [
                imageio_ffmpeg.get_ffmpeg_exe(),
                *["-y", "-xerror", "-v", "error", "-f", "rawvideo", "-pix_fmt", "rgb24"],
                *["-s", f"{frame.shape[1]}x{frame.shape[0]}", "-r", str(frame_rate), "-i", "-"],
                *["-vf", _FILTERS[path.suffix.lower()], f"file:{path}"],
            ]
            encoder = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log)
        assert encoder.stdin is not None
        try:
            encoder.stdin.write(frame.tobytes())
        except OSError:
            check_encoder()
            raise

    def check_encoder() -> None:
        status = encoder.wait() if encoder else 0
        log.seek(0)
        if (message := log.readline().decode(errors="replace").strip()) or status:
            raise OSError(f"ffmpeg exited with status {status}. {message}")

    with tempfile.TemporaryFile() as log:
        try:
            yield write_frame
        finally:
            if encoder is not None:
                encoder.communicate()
        check_encoder()
