"""Speech to text, with a stock Whisper on the GPU."""

import argparse

import soundfile
import torch
import torch.nn.functional as F
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

import torch_webgpu_ops as wg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("recording", help="a WAV, FLAC, Ogg or MP3 file")
parser.add_argument("--model", default="openai/whisper-base", help="a hub name or a folder")
args = parser.parse_args()

wg.register_device()
processor = AutoProcessor.from_pretrained(args.model)
model = AutoModelForSpeechSeq2Seq.from_pretrained(args.model).to("webgpu")
print(f"adapter: {wg.adapter_info()}")

channels, own_rate = soundfile.read(args.recording, dtype="float32", always_2d=True)
sound, rate = torch.from_numpy(channels).mean(1), processor.feature_extractor.sampling_rate
size = (1, len(sound) * rate // own_rate)
sound = F.interpolate(sound.view(1, 1, 1, -1), size, mode="bicubic", antialias=True).flatten()

for stretch in sound.split(processor.feature_extractor.n_samples):  # Whisper hears 30 seconds at a time.
    batch = processor(stretch.numpy(), sampling_rate=rate, return_attention_mask=True, return_tensors="pt")
    print(processor.decode(model.generate(**batch.to("webgpu"))[0], skip_special_tokens=True).strip())
