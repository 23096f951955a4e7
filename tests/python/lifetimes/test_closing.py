"""Closing from callbacks, and what an owner's close lets go of."""

import contextlib
import gc
import threading
import time
import weakref

import numpy as np
import pytest
import torch

import shardwire as sw
from processes import run_script
from tensors import numbered


@pytest.mark.parametrize("copy", [False, True])
def test_a_volume_lets_go_of_the_memory_of_shares_that_live_on(volume, copy):
    model = torch.nn.Linear(2, 2)
    alive = weakref.ref(model.weight.untyped_storage())
    share = volume.share("m", model, copy=copy)
    share.publish(1)
    del model
    volume.close()
    gc.collect()
    assert alive() is None
    assert share.version is None


def test_close_waits_for_the_thread_that_is_freeing_its_tensors(volume, client):
    started, freed = threading.Event(), threading.Event()

    def free_slowly():
        started.set()
        time.sleep(0.2)
        freed.set()

    array = np.zeros(4)
    weakref.finalize(array, free_slowly)
    volume.put("w", array, copy=False)
    del array

    def delete():
        with contextlib.suppress(sw.PeerLost):  # The volume may close before it has replied.
            client.delete_key("w")

    deleter = threading.Thread(target=delete)
    deleter.start()
    assert started.wait(30)
    volume.close()
    assert freed.is_set()
    deleter.join()


@pytest.mark.parametrize("reshare", [False, True])
def test_a_client_lets_go_of_the_memory_of_subscriptions_that_live_on(volume, client, reshare):
    volume.share("m", {"w": numbered(3)}).publish(1)
    out = torch.zeros(3)
    alive = weakref.ref(out.untyped_storage())
    subscription = client.subscribe("m", {"w": out}, reshare=reshare)
    subscription.pull()
    del out
    client.close()
    gc.collect()
    assert alive() is None
    assert subscription.version == 1


@pytest.mark.parametrize("closed", ["share", "volume"])
def test_a_provider_may_close_its_share_or_volume(volume, client, closed):
    objects = {}

    def parts():
        if objects:
            objects[closed].close()
        return {"w": numbered(3)}

    share = volume.share("m", parts)
    objects.update(share=share, volume=volume)
    with contextlib.suppress(sw.Cancelled):  # Unless it has nothing left to wait for.
        share.publish(1)
    assert client.keys() == []
    with pytest.raises(sw.InvalidArgument, match="closed"):
        share.publish(2)


@pytest.mark.parametrize("closed", ["handle", "subscription", "client"])
def test_a_provider_may_end_its_pull(client, closed):
    objects, started, out = {}, threading.Event(), torch.zeros(3)

    def parts():
        if threading.current_thread() is not threading.main_thread():
            started.wait()
            objects[closed].close()
        return {"w": out}

    subscription = client.subscribe("m", parts)
    objects.update(handle=subscription.pull_async(), subscription=subscription, client=client)
    started.set()
    with pytest.raises(sw.Cancelled):
        objects["handle"].wait()


@pytest.mark.parametrize("closed", ["batch", "region", "endpoint"])
def test_a_signal_handler_may_close_what_a_transfer_uses(closed):
    output = run_script(f"""
        import os, signal, subprocess, sys, shardwire as sw

        OWNER = '''if True:
            import sys, shardwire as sw
            endpoint = sw.Endpoint()
            print(endpoint.register_memory(bytes(8)).descriptor().hex(), flush=True)
            sys.stdin.read()
        '''
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        owner = subprocess.Popen([sys.executable, "-c", OWNER], **pipes)
        try:
            endpoint = sw.Endpoint(transports="tcp")
            region = endpoint.register_memory(bytearray(8))
            remote = endpoint.import_region(bytes.fromhex(owner.stdout.readline()))
            batch = endpoint.prepare_read(region, remote, [(0, 0, 8)])
            owner.send_signal(signal.SIGSTOP)
            os.waitpid(owner.pid, os.WUNTRACED)
            signal.signal(signal.SIGALRM, lambda *_: {closed}.close())
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            batch.run()
        except sw.Cancelled:
            print("cancelled")
        finally:
            owner.kill()
            owner.communicate()
    """)
    assert output == "cancelled\n"
