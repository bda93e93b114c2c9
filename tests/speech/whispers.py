"""Tiny random Whispers with windows of two seconds, sounds for them, and transformers' output as the oracle."""

from fractions import Fraction
from functools import cache

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests import tiny

RATE, WINDOW, POSITIONS, TARGET = 16000, 2, 100, 64
LANGUAGES = ("en", "zh", "de", "es", "fr")
TEXT = len(tiny.WORDS)
FIRST_TIME = TEXT + 13  # where there are five languages
PLAIN = {"temperature": 0, "no_speech_threshold": None}  # as transformers is by default

# name -> mel bins, languages, the encoder's layers and the decoder's
SHAPES = {
    "tiny": (80, LANGUAGES, 2, 2),
    "smaller": (80, LANGUAGES, 1, 1),
    "distilled": (80, LANGUAGES, 2, 1),  # with the encoder of "tiny"
    "large-v3": (128, (*LANGUAGES, "yue"), 2, 2),  # one more language moves every later id
    "turbo": (128, (*LANGUAGES, "yue"), 3, 1),
    "english": (80, LANGUAGES[:-1], 2, 2),
}


def build(name, width=32):
    mels, languages, encoder_layers, decoder_layers = SHAPES[name]
    roles = ("translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps")
    specials = [f"<|{token}|>" for token in ("endoftext", "startoftranscript", *languages, *roles)]
    tokens = [*(f"▁{word}" for word in tiny.WORDS), *specials, *(f"<|{t / 50:.2f}|>" for t in range(POSITIONS + 1))]
    ids = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.WordLevel(ids, unk_token="<|endoftext|>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=specials)
    marks = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), TEXT) | {"decoder_start_token_id": TEXT + 1}
    sizes = {
        f"{side}_{size}": n for side in ("encoder", "decoder") for size, n in (("attention_heads", 2), ("ffn_dim", 48))
    }
    config = transformers.WhisperConfig(
        vocab_size=len(ids),
        num_mel_bins=mels,
        d_model=width,
        encoder_layers=encoder_layers,
        decoder_layers=decoder_layers,
        max_source_positions=POSITIONS,
        max_target_positions=TARGET,
        begin_suppress_tokens=None,
        **sizes,
        **marks,
    )
    torch.manual_seed(0)
    model = tiny.randomise(transformers.WhisperForConditionalGeneration(config), seed=3)
    with torch.no_grad():
        model.model.encoder.embed_positions.weight *= 0.2  # or the sound would hardly count
        model.proj_out.weight[ids["<|0.00|>"] :] *= 0.7  # so that segments have a few words
        for layer in model.model.decoder.layers:
            layer.encoder_attn.q_proj.weight *= 3
            layer.encoder_attn.out_proj.weight *= 3
    if name == "distilled":
        model.model.encoder.load_state_dict(build("tiny")[0].model.encoder.state_dict())
    multilingual = {
        "lang_to_id": {f"<|{code}|>": ids[f"<|{code}|>"] for code in languages},
        "task_to_id": {task: ids[f"<|{task}|>"] for task in roles[:2]},
    }
    model.generation_config = transformers.GenerationConfig(
        max_length=TARGET,
        suppress_tokens=[3, 7, *range(TEXT + 1, ids["<|notimestamps|>"])],
        begin_suppress_tokens=[5, TEXT],
        no_timestamps_token_id=ids["<|notimestamps|>"],
        prev_sot_token_id=ids["<|startofprev|>"],
        max_initial_timestamp_index=10,
        alignment_heads=[[3, 0]] if name == "distilled" else [[0, 1], [decoder_layers - 1, 0]],
        is_multilingual=name != "english",
        **({} if name == "english" else multilingual),
        **marks,
    )
    return model, tokenizer


def save(folder, name, width=32):
    for part in build(name, width):
        part.save_pretrained(folder)
    return folder


def sound(seconds, seed=0):
    """Tones that change a few times a second, over a little noise."""
    rng, count = np.random.default_rng(seed), round(seconds * RATE)
    pitch, level = (np.repeat(rng.uniform(*span, count // 3000 + 1), 3000)[:count] for span in ((100, 4000), (0, 0.7)))
    return (level**2 * np.sin(np.cumsum(pitch) * 2 * np.pi / RATE) + rng.normal(0, 0.002, count)).astype(np.float32)


@cache
def load(checkpoint):
    return transformers.WhisperForConditionalGeneration.from_pretrained(checkpoint, attn_implementation="eager").eval()


def features(model, samples):
    seconds = model.config.max_source_positions // 50
    extractor = transformers.WhisperFeatureExtractor(model.config.num_mel_bins, chunk_length=seconds)
    whole = {"truncation": False, "padding": "longest"} if len(samples) > seconds * RATE else {}
    return extractor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features


def oracle(checkpoint, samples, timestamps=True, prompt=None, **options):
    """Each segment's start, end and token ids."""
    model = load(str(checkpoint))
    settings = model.generation_config
    if settings.is_multilingual:
        options.setdefault("task", "transcribe")
    if prompt:
        options["prompt_ids"] = torch.tensor([settings.prev_sot_token_id, *prompt])
    made = model.generate(features(model, samples), return_timestamps=timestamps, return_segments=True, **options)
    return [(round(float(s["start"]), 3), round(float(s["end"]), 3), s["tokens"].tolist()) for s in made["segments"][0]]


def writing(*script):
    """A logits processor that has each window say these tokens, and end."""

    def force(ids, scores):
        written = ids[0].tolist()[3:]
        scores[:] = -np.inf
        scores[0, [*script, TEXT][len(written)]] = 0
        return scores

    return force


def timed(transcript):
    return [(segment.start, segment.end, segment.token_ids) for segment in transcript.segments]


def write(path, samples, codec=None, rate=RATE, layout="mono", video_seconds=0, start=0, bit_rate=None, **options):
    """Encode 16 kHz samples as a file of the kind that its suffix names, with the same sound in every channel."""
    import av  # here, since the GPU's tests run without it

    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec or container.default_audio_codec, rate=rate, layout=layout)
        if bit_rate:
            stream.codec_context.bit_rate = bit_rate
        if video_seconds:
            video = container.add_stream("mpeg4", rate=1, width=16, height=16)
            for picture in [*(av.VideoFrame(16, 16, "yuv420p") for _ in range(video_seconds)), None]:
                container.mux(video.encode(picture))
        channels = np.repeat(samples, stream.codec_context.layout.nb_channels)[None]
        frame = av.AudioFrame.from_ndarray(channels, "flt", layout)
        frame.sample_rate, frame.pts = RATE, start * RATE
        frame.time_base = Fraction(1, RATE)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path
