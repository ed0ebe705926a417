"""Writes small networks of random weights, for ONNX Runtime and for llama.cpp."""

import gguf
import numpy as np
import onnx
from onnx import helper, numpy_helper

random = np.random.default_rng(0)


def weights(*shape):
    return (random.standard_normal(shape) / shape[-1] ** 0.5).astype("f")


layers = range(6)
nodes = [helper.make_node("MatMul", [f"x{at}", f"w{at}"], [f"x{at + 1}"]) for at in layers]
ends = [[helper.make_tensor_value_info(name, 1, [96, 320])] for name in ("x0", "x6")]
constants = [numpy_helper.from_array(weights(320, 320), f"w{at}") for at in layers]
graph = helper.make_graph(nodes, "layers", *ends, constants)
onnx.save(
    helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]),
    "layers.onnx",
)

WIDTH, HIDDEN, WORDS = 256, 768, 512
file = gguf.GGUFWriter("layers.gguf", "llama")
file.add_context_length(8192)
file.add_embedding_length(WIDTH)
file.add_feed_forward_length(HIDDEN)
file.add_block_count(len(layers))
file.add_head_count(4)
file.add_layer_norm_rms_eps(1e-5)
file.add_vocab_size(WORDS)
file.add_tokenizer_model("no_vocab")
shapes = {"token_embd": (WORDS, WIDTH), "output": (WORDS, WIDTH), "output_norm": (WIDTH,)}
for at in layers:
    block = {f"attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "output")}
    block |= {"ffn_gate": (HIDDEN, WIDTH), "ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
    block |= {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
    shapes |= {f"blk.{at}.{name}": shape for name, shape in block.items()}
for name, shape in shapes.items():
    file.add_tensor(f"{name}.weight", weights(*shape))
file.write_header_to_file()
file.write_kv_data_to_file()
file.write_tensors_to_file()
