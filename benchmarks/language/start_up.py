"""Times this process's first token from a GGUF file, and prints the seconds of each part as JSON.

The yardstick is the import of torch and of transformers' Llama, which any way to run the model pays.
Run it twice: the second process finds its shaders on disk.
"""

import argparse
import json
import time


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.language.start_up", description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--prompt", type=int, nargs="+", default=list(range(3, 19)), metavar="ID")
    args = parser.parse_args()

    start = time.perf_counter()
    import torch
    from transformers import LlamaForCausalLM  # noqa: F401

    imported = time.perf_counter()
    import torch_webgpu_ops as wg

    model = wg.load_gguf(args.file)
    loaded = time.perf_counter()
    tokens = model.generate(torch.tensor([args.prompt]), min_new_tokens=1, max_new_tokens=1).tolist()
    end = time.perf_counter()

    report = {"imports": imported - start, "after the imports": end - imported}
    report |= {"of that, loading": loaded - imported, "of that, generate()": end - loaded}
    seconds = {name: round(value, 3) for name, value in report.items()}
    print(json.dumps(seconds | {"adapter": wg.adapter_info().name, "tokens": tokens}))


if __name__ == "__main__":
    main()
