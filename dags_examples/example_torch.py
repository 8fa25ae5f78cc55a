"""Fits a line with torch.distributed, on two ranks that each have half of the data. The nodes need PyTorch."""

from airflow.sdk import DAG, task

from airflow_hpc_provider import Job, Resources


def fit(steps=200):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    # Alone, the ranks would find the slopes 2 and 4.
    x = torch.linspace(-1, 1, 50).unsqueeze(1)
    y = (2 + 2 * rank) * x
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    result = {"slope": round(model.module.weight.item(), 3), "ranks": dist.get_world_size()}
    dist.destroy_process_group()
    return result


with DAG("example_torch"):
    two = Job(resources=Resources(tasks_per_node=2, walltime="10m"))
    task.slurm(fit, conn_id="cluster", per_task=True, job_defaults=two)()
