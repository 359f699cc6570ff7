"""Will Llama-8B fit eight cards? It is built on the meta device, and sharded by FSDP2."""

import resource
import time

import torch

import gdebug


def main() -> None:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=128256,
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        use_cache=False,
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
    tokens, started = torch.zeros(1, 2048, dtype=torch.long), time.perf_counter()
    batch = {"input_ids": tokens, "labels": tokens}
    with gdebug.debug(model, batch, train=True, plan_for="cuda", world_size=8) as session:
        print(session.recompute.footprint("adamw"))
        print(f"footprint: {time.perf_counter() - started:.0f} s (goal 60)", flush=True)
        started = time.perf_counter()
        found = session.recompute.largest("batch", total="80 GiB", optimizer="adamw")
        print(repr(found))
        print(f"largest: {time.perf_counter() - started:.0f} s (goal 300), {found.probes} probes")
    whose = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    held = sum(resource.getrusage(who).ru_maxrss for who in whose) * 1024 / 1e9
    print(f"memory, with the worker's: {held:.2f} GB (goal 2)")


if __name__ == "__main__":
    main()
