"""Trains a small classifier with DistributedDataParallel, on data that it makes up.

    fabtrace run --sinks recorder,perfetto -- torchrun --nproc-per-node 2 examples/ddp_train.py

Like all_reduce.py, it also runs with fewer GPUs than ranks.
"""

import argparse

import torch
import torch.distributed as dist
from all_reduce import join_job  # type: ignore[import-not-found]
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FEATURES, CLASSES, SAMPLES = 64, 10, 4096


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()

    gpu = join_job()
    torch.manual_seed(0)
    inputs = torch.randn(SAMPLES, FEATURES)
    data = TensorDataset(inputs, (inputs @ torch.randn(FEATURES, CLASSES)).argmax(dim=1))
    sampler = DistributedSampler(data)
    # Each epoch forks new workers, from a process whose plugin is running.
    loader = DataLoader(data, 256, sampler=sampler, num_workers=2, multiprocessing_context="fork")
    layers = nn.Sequential(nn.Linear(FEATURES, 1024), nn.ReLU(), nn.Linear(1024, CLASSES))
    model = nn.parallel.DistributedDataParallel(layers.to(gpu), device_ids=[gpu])
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        mean_loss = torch.zeros((), device=gpu)
        for batch, labels in loader:
            loss = nn.functional.cross_entropy(model(batch.to(gpu)), labels.to(gpu))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            mean_loss += loss.detach() / len(loader)
        dist.all_reduce(mean_loss, dist.ReduceOp.AVG)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {mean_loss.item():.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
