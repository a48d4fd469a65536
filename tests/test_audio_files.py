"""The audio benchmark reads WAV files as users save them."""

import numpy as np
import pytest
import scipy.io.wavfile
import torch

from benchmarks import audio


def tone(rate):
    return np.sin(2 * np.pi * 200 * np.arange(rate) / rate)


def test_any_rate_width_and_number_of_channels(tmp_path):
    (tmp_path / "._a.wav").write_text("a resource fork")
    scipy.io.wavfile.write(tmp_path / "a.WAV", 8000, (tone(8000) * 120 + 128).astype(np.uint8))
    scipy.io.wavfile.write(tmp_path / "b.wav", 44100, np.stack([tone(44100)] * 2, 1))
    clips = torch.cat([audio.read_speech(path) for path in audio.find_speech(tmp_path)])
    wanted = torch.from_numpy(2**0.5 * tone(audio.RATE)).float().expand(2, -1)
    torch.testing.assert_close(clips[:, 100:-100], wanted[:, 100:-100], atol=0.02, rtol=0)
    with pytest.raises(SystemExit, match=r"cannot read the WAV file .*_a.wav"):
        audio.read_speech(tmp_path / "._a.wav")
