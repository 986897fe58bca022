"""MiniLM under ``freeze``, in float32 and int8, beside ONNX Runtime on Xenova's two exports.

python -m benchmarks.models.encoder_inference

Both sides take NumPy arrays and give every token's vector. An error is the relative distance from
ONNX Runtime's float32 result.
"""

import argparse
from functools import partial

import numpy as np
import onnxruntime
from fnn_kernels.cores import usable_cores
from huggingface_hub import hf_hub_download

from benchmarks.timing import race, relative_error
from functional_nn import freeze, models

SHAPES = ((1, 16), (1, 128), (32, 64))
FILES = {"float32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}


def session(file: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    return onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", file), options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precisions", nargs="+", default=list(FILES), choices=list(FILES))
    precisions = parser.parse_args().precisions
    model, peers = models.pretrained_encoder(), {name: session(x) for name, x in FILES.items()}
    frozen = {name: freeze(model, precision=name) for name in precisions}

    print("| Tokens | Precision | Ours, ms | ONNX Runtime, ms | Speed-up | Our error | Its error |")
    print("| --- " * 7 + "|")
    for shape in SHAPES:
        ids = np.random.default_rng(0).integers(1000, 20_000, shape)
        feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        inputs, want = list(map(np.int32, feeds.values())), peers["float32"].run(None, feeds)[0]
        for name in precisions:
            contestants = {
                "ours": lambda run=frozen[name], inputs=inputs: np.asarray(run(*inputs)),
                "peer": partial(peers[name].run, None, feeds),
            }
            ours, peer = race(contestants, rounds=3, seconds=0.1, settle=0.1).values()
            errors = [relative_error(run(), want) for run in contestants.values()]
            print(
                f"| {shape[0]} x {shape[1]} | {name} | {ours:.3g} | {peer:.3g} | "
                f"{peer / ours:.2f}x | {errors[0]:.0e} | {errors[1]:.0e} |"
            )


if __name__ == "__main__":
    main()
