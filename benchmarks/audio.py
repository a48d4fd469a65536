"""Groups along time, against groups across channels, on wav2vec 2.0 in inference.

`--data` is a WAV file of English speech, or a folder of them. The outputs of the seven convolution
layers, of shape (batch, channel, time), are compressed. Transcripts are compared with exact ones.
"""

from pathlib import Path
from typing import Any

import scipy.io.wavfile
import scipy.signal
import torch
import transformers
from slimtorch.nn import CompressOutput
from torch import Tensor

from benchmarks import harness

MODEL, RATE = "facebook/wav2vec2-base-960h", 16_000
THRESHOLDS = (0.25, 0.5, 1.0)
GROUPS: dict[str, dict[str, Any]] = {
    "64 steps": {"group": 64},
    "64 channels": {"group": (64, 1)},
    "4 steps, ungraded": {"group": 4, "graded": False},
    "4 channels, ungraded": {"group": (4, 1), "graded": False},
}


def read_speech(path: Path) -> Tensor:
    """(1, time) at the model's rate, with mean 0 and deviation 1."""
    try:
        rate, samples = scipy.io.wavfile.read(path)
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot read the WAV file {path}: {error}") from None
    if len(samples) < rate / 10:
        raise SystemExit(f"{path} must last 0.1 s or more, got {len(samples) / rate:.3f} s")
    mono = samples.reshape(len(samples), -1).mean(1)
    x = torch.from_numpy(scipy.signal.resample_poly(mono - mono.mean(), RATE, rate)).float()
    return torch.nn.functional.layer_norm(x, x.shape)[None]


def find_speech(data: Path | None) -> list[Path]:
    paths = [data] if data else []
    if data and data.is_dir():
        paths = sorted(p for p in data.rglob("[!.]*") if p.suffix.lower() == ".wav")
    if not paths:
        raise SystemExit(f"--data must be a WAV file or a folder of them, got {data}")
    return paths


@torch.inference_mode()
def main() -> None:
    args = harness.parser(__doc__).parse_args()
    clips = [read_speech(path).to(args.device) for path in find_speech(args.data)]
    model = transformers.Wav2Vec2ForCTC.from_pretrained(MODEL).to(args.device).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    layers, rows = model.wav2vec2.feature_extractor.conv_layers, harness.Rows("audio", args)

    def recognise() -> tuple[Tensor, list[str]]:
        logits = [model(clip).logits[0] for clip in clips]
        return torch.cat(logits), [tokenizer.decode(own.argmax(1)) for own in logits]

    exact, transcripts = recognise()
    print(*transcripts, sep="\n")
    sizes: list[tuple[int, int]] = []
    for threshold in THRESHOLDS:
        for name, options in GROUPS.items():
            # One deviation for the whole clip, so that a group may span channels.
            with CompressOutput(threshold, channel_dim=0, **options).attach(layers) as hooks:
                for layer in layers:
                    hooks.enter_context(
                        layer.register_forward_hook(
                            lambda _, __, y: sizes.append((y.nbytes, y.held_bytes))
                        )
                    )
                logits, texts = recognise()
            before, after = map(sum, zip(*sizes, strict=True))
            sizes.clear()
            rows.add(
                group=name, threshold=threshold, saving=before / after,
                logit_error=float((logits - exact).norm() / exact.norm()),
                same_transcripts=sum(map(str.__eq__, texts, transcripts)), clips=len(clips),
                seconds_of_speech=sum(clip.numel() for clip in clips) / RATE, model=MODEL,
            )  # fmt: skip


if __name__ == "__main__":
    main()
