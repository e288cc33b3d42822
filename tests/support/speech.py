"""Sentences that espeak-ng speaks, and what transformers' Whisper makes of them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from scipy.io import wavfile
from scipy.signal import resample_poly

SENTENCE = "The weather is nice today, so we are going to the park."
STORY = """
Once upon a time there was a small house at the end of a long road. An old woman lived there with her dog and her cat.
Every morning she went to the market and bought some bread and some milk. In the afternoon she worked in the garden.
One day a young man came to the door and asked for a glass of water. He had been walking for many hours.
She gave him the water, and then she asked him where he was going. He said that he was looking for his brother.
His brother had left home three years ago, and nobody had heard from him since. The woman thought for a moment.
Then she told him about a man who worked at the station in the next town. He had the same eyes and the same voice.
The young man thanked her and ran down the road as fast as he could. That evening the two brothers came back together.
They had dinner in the kitchen and talked until the middle of the night. The next day they all went to the river.
It was the best summer that any of them could remember, and they still talk about it every year.
"""


def spoken(path, text, rate=16000, channels=1, voice="en-us"):
    subprocess.run(["espeak-ng", "-v", voice, "-s", "150", "-w", path, " ".join(text.split())], check=True)
    own_rate, samples = wavfile.read(path)
    samples = resample_poly(0.8 * samples, rate, own_rate)
    wavfile.write(path, rate, np.stack([samples / (1 + n) for n in range(channels)], 1).astype(np.int16))
    return path


def recordings(folder):
    """Returns the path and the arguments of each case, by name."""
    wavfile.write(folder / "silence.wav", 16000, np.zeros(48000, np.int16))
    german = spoken(
        folder / "german.wav", "Guten Morgen. Ich habe heute keine Zeit, denn ich muss arbeiten.", voice="de"
    )
    return {
        "short": (spoken(folder / "short.wav", SENTENCE), {}),
        "telephone": (spoken(folder / "telephone.wav", SENTENCE, 8000), {}),
        "stereo": (spoken(folder / "stereo.wav", "Please call me tomorrow at nine in the morning.", 44100, 2), {}),
        "silence": (folder / "silence.wav", {}),
        "detected": (german, {}),
        "translated": (german, {"language": "de", "task": "translate"}),
        "long": (spoken(folder / "long.wav", STORY), {}),
    }


_WITH_TRANSFORMERS = """
import json, sys, numpy, transformers
processor = transformers.WhisperProcessor.from_pretrained(sys.argv[1])
model = transformers.WhisperForConditionalGeneration.from_pretrained(sys.argv[1])
def transcript(path, arguments):
    samples = numpy.load(path)
    whole = {"truncation": False, "padding": "longest"} if len(samples) > 480000 else {}
    features = processor(samples, sampling_rate=16000, return_tensors="pt", **whole).input_features
    arguments["return_timestamps"] = bool(whole)
    return processor.batch_decode(model.generate(features, **arguments), skip_special_tokens=True)[0].strip()
print(json.dumps({name: transcript(*case) for name, case in json.load(sys.stdin).items()}))
"""


def transformers_transcripts(model, cases):
    given = {}
    for name, (path, arguments) in cases.items():
        rate, samples = wavfile.read(path)
        mono = samples.reshape(len(samples), -1).mean(1) / 32768
        np.save(path.with_suffix(".npy"), resample_poly(mono, 16000, rate).astype(np.float32))
        given[name] = str(path.with_suffix(".npy")), arguments
    command = [Path(sys.prefix, "pytorch/bin/python"), "-c", _WITH_TRANSFORMERS, model]
    return json.loads(subprocess.check_output(command, input=json.dumps(given), text=True))
