"""Signals, exit, fork and garbage collection. Each runs in an interpreter of its own."""

import textwrap

import pytest
import torch
from torch.utils.data import DataLoader

from processes import run_script
from tensors import identical, numbered

LIVE_OBJECTS = """
import gc, os, signal, sys, threading, time
import shardwire as sw

sys.modules["torch"] = sys.modules["numpy"] = None  # They would only make this slower.
registry = sw.Registry()
volume, client = sw.Volume(registry.address), sw.Client(registry.address)
weights, out = volume.empty((1000,), "uint8"), volume.empty((1000,), "uint8")
volume.put("w", weights, copy=False)
share = volume.share("model", lambda: {"w": weights})
share.publish(1)
subscription = client.subscribe("model", lambda: {"w": out})
subscription.pull()

def soon(number):
    threading.Timer(0.2, os.kill, (os.getpid(), number)).start()
"""


def run_with_live_objects(source):
    return run_script(LIVE_OBJECTS + textwrap.dedent(source))


def test_ctrl_c_interrupts_every_wait():
    output = run_with_live_objects("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for wait in (
            lambda: client.wait("nothing"),
            lambda: share.wait_pulled(readers=2),
            lambda: subscription.pull(min_version=2),
            lambda: subscription.pull_async(min_version=2).wait(),
        ):
            try:
                soon(signal.SIGINT)
                wait()
            except KeyboardInterrupt:
                print("interrupted")
        print(subscription.pull().version)
    """)
    assert output == "interrupted\n" * 4 + "1\n"


def test_a_signal_handler_may_use_and_close_the_client_that_waits():
    output = run_with_live_objects("""
        def handler(number, frame):
            print(client.exists("w"))
            client.close()

        signal.signal(signal.SIGTERM, handler)
        try:
            soon(signal.SIGTERM)
            client.wait("nothing")
        except sw.Cancelled:
            print("cancelled")
    """)
    assert output == "True\ncancelled\n"


ENDINGS = {
    "idle": "",
    "in a cycle": "cycle = [registry, volume, client, share, subscription]; cycle.append(cycle)",
    "pulling": "handle = subscription.pull_async(min_version=2)",
    "in a callback": """
        entered = threading.Event()
        def slowly():
            entered.set()
            time.sleep(0.2)
            return {"w": out}
        slow = client.subscribe("model", slowly)
        entered.clear()
        handle = slow.pull_async(min_version=2)
        entered.wait()
    """,
    "a daemon thread whose error is being made": """
        def make_slowly(*arguments):
            making.set()
            while True:
                time.sleep(0.0001)
        making = threading.Event()
        sw._errors.from_engine = make_slowly
        threading.Thread(target=client.get, args=("nothing",), daemon=True).start()
        making.wait()
    """,
    "busy daemon threads": """
        def forever(call):
            while True:
                try:
                    call()
                except sw.Error:
                    pass
        serving = [sw.Registry()]
        def replace_registry():
            serving.append(sw.Registry())
            serving.pop(0).close()
        for call in (
            subscription.pull,
            lambda: client.get("w"),
            lambda: client.wait("nothing"),
            replace_registry,
        ):
            threading.Thread(target=forever, args=(call,), daemon=True).start()
        time.sleep(0.1)
    """,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_interpreter_exits_cleanly(ending):
    assert run_with_live_objects(textwrap.dedent(ENDINGS[ending]) + "\nprint('end')") == "end\n"


def test_a_handle_may_be_collected_by_its_own_call():
    output = run_with_live_objects("""
        dropped, collected = threading.Event(), threading.Event()
        def collecting():
            if threading.current_thread() is not threading.main_thread():
                dropped.wait()
                gc.collect()
                collected.set()
            return {"w": out}

        gc.disable()
        cycle = [client.subscribe("model", collecting).pull_async(min_version=2)]
        cycle.append(cycle)
        del cycle
        dropped.set()
        collected.wait()
        print("collected")
    """)
    assert output == "collected\n"


def test_a_forked_child_leaves_the_parents_objects_alone():
    output = run_with_live_objects("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # About forking with threads.
        handle = subscription.pull_async(min_version=2)
        address = registry.address
        if os.fork() == 0:
            try:
                client.keys()
            except sw.InvalidArgument as error:
                print(error)
            print(sw.Client(address).keys())
            volume.close()
            del share, handle
            sys.exit()
        print(os.wait()[1])
        share.publish(2)
        print(handle.wait().version, client.keys())
    """)
    assert output.splitlines() == [
        "this object belongs to the parent process; make a new one here",
        "['model/w', 'w']",
        "0",
        "2 ['model/w', 'w']",
    ]


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_data_loader_workers_do_no_harm(volume, client):
    weights, out = volume.empty((6,), torch.float32).copy_(numbered(6)), torch.zeros(6)
    share, subscription = volume.share("m", {"w": weights}), client.subscribe("m", {"w": out})
    share.publish(0)
    loader = DataLoader(client.get("m/w"), 3, num_workers=2, multiprocessing_context="fork")
    for version, batch in enumerate(loader, start=1):
        with share.update(version):
            weights += batch.sum()
        subscription.pull(version=version)
    assert identical(out, numbered(6) + 15)
    assert identical(client.get("m/w"), out)
