"""A two-rank job. Each rank saves its gradients in the directory that the argument names."""

import sys

from tests.torch.tiny_models import bt, build_batch, build_model, expect_fallback, torch


def run_rank(rank, model, directory):
    torch.distributed.init_process_group(
        "gloo", f"file://{directory}/store", rank=rank, world_size=2
    )
    parallel_model = torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(2):  # the second step would raise if a gradient had not been reduced
        model.zero_grad()
        with expect_fallback(None):
            parallel_model(**build_batch(["right", "left"][rank])).loss.backward()
    torch.save({name: x.grad for name, x in model.named_parameters()}, f"{directory}/{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    # The ranks are forked, so that transformers is imported once. That requires a single thread.
    torch.set_num_threads(1)
    arguments = bt.accelerate(build_model("Llama")), sys.argv[1]
    torch.multiprocessing.start_processes(run_rank, arguments, nprocs=2, start_method="fork")
