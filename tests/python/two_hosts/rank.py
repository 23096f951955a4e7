"""Each rank shares one element of a tensor, and pulls both."""

import torch
import torch.distributed as dist

import shardwire as sw

dist.init_process_group("gloo")
with sw.bootstrap() as job:
    volume = sw.Volume(job.address, token=job.token)
    client = sw.Client(job.address, token=job.token)
    place = {"rank": job.rank, "world_size": job.world_size}
    mine = sw.layouts.sharded("w", torch.tensor([float(job.rank)]), dim=0, **place)
    share = volume.share("model", mine, run=job.run, **place)
    share.publish(1)

    out = torch.empty(job.world_size)
    report = client.subscribe("model", {"w": out}).pull(group=dist.group.WORLD)
    transports = "+".join(sorted(source.transport for source in report.sources))
    host = job.address.split(":")[0]
    # One write, since the other rank shares this stream.
    print(f"rank {job.rank} read {out.tolist()} by {transports} through {host}\n", end="")
    dist.barrier()
dist.destroy_process_group()
