"""`layouts.trace`, against simply running each loader on real tensors."""

import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import shardwire as sw
from shardwire.layouts import trace
from tensors import identical, numbered

SOURCE = {"a": numbered(4, 6, start=1), "b": numbered(4, 6, start=31), "c": numbered(6, start=61)}
SOURCE = {key: tensor.float() for key, tensor in SOURCE.items()}


class Engine(nn.Module):
    """By default it copies each key to its own parameter. `step` does so for "a"."""

    def __init__(self, step=None, after=None):
        super().__init__()
        self.step, self.after, self.memo = step, after, {}
        for name, shape in {"a": (4, 6), "b": (4, 6), "c": (6,), "wide": (8, 12)}.items():
            self.register_parameter(name, nn.Parameter(torch.full(shape, -1.0)))
        self.register_buffer("narrow", torch.zeros(4, 6, dtype=torch.bfloat16))
        self.register_buffer("zeros", torch.zeros(6, 6))

    def load_weights(self, weights):
        for name, tensor in weights:
            if name == "a" and self.step:
                self.step(self, tensor)
            else:
                getattr(self, name).data.copy_(tensor)
        if self.after:
            self.after(self)


def state_of(engine):
    return {name: tensor.clone() for name, tensor in engine.state_dict().items()}


def differences(left, right):
    assert left.keys() == right.keys()
    return [
        name for name in left if not identical(left[name].contiguous(), right[name].contiguous())
    ]


def deliver(traced, source):
    """As a pull does: staged keys come in a buffer that is then used again."""
    for part in traced.parts:
        box = zip(part.slice.offsets, part.slice.shape, strict=True)
        values = source[part.key][tuple(slice(at, at + size) for at, size in box)]
        assert part.global_shape == source[part.key].shape
        part.tensor.copy_(values.reshape(part.tensor.shape))
    for key in traced.staged:
        buffer = source[key].clone()
        traced.load([(key, buffer)])
        buffer.fill_(-7)


def checked(make, source=SOURCE, loader=lambda engine: engine.load_weights, **options):
    """Traces an engine, and compares two versions with those of one that simply loads them."""
    engine, reference = make(), make()
    before, addresses = state_of(engine), [each.data_ptr() for each in engine.parameters()]
    traced = trace(loader(engine), source, **options)
    assert differences(state_of(engine), before) == []
    assert [each.data_ptr() for each in engine.parameters()] == addresses
    for version in (source, {key: tensor * -1.37 for key, tensor in source.items()}):
        deliver(traced, version)
        with torch.no_grad():
            loader(reference)((key, tensor.clone()) for key, tensor in version.items())
        assert differences(state_of(engine), state_of(reference)) == []
    return traced


def padded(e, w):
    e.zeros[:4].copy_(w)
    e.zeros[4:5].fill_(0)
    e.zeros[5:] = 0


def in_columns(e, w):
    e.wide[:4, :3] = w[:, 3:]
    e.wide[:4, 3:6] = w[:, :3]


def by_a_table(e, w):
    e.wide[int(e.zeros[0, 0].item()) + torch.tensor([1, 2]).tolist()[1], :6].copy_(w[0])


DIRECT = {
    "narrow": lambda e, w: e.a.data.narrow(0, 2, 2).copy_(w.narrow(0, 1, 2)),
    "chunks": lambda e, w: e.a[:, :3].copy_(w.chunk(2, dim=1)[1]),
    "a row": lambda e, w: e.wide[3, 2:8].copy_(w.unbind()[2]),
    "one element": lambda e, w: e.a[1, 1].copy_(w[2, 3]),
    "transposed": lambda e, w: e.wide[:6, :4].copy_(w.t()),
    "transposed in place": lambda e, w: e.wide[:6, :4].copy_(w.unsqueeze_(0).squeeze_(0).t_()),
    "made contiguous": lambda e, w: e.wide[:3, :4].copy_(w.T.contiguous()[3:]),
    "flattened": lambda e, w: e.wide[0].copy_(w.flatten()[6:18]),
    "rows permuted": lambda e, w: e.a.copy_(w.view(2, 2, 6).transpose(0, 1).reshape(4, 6)),
    "interleaved": lambda e, w: (e.wide[:4, ::2].copy_(w), e.wide[:4, 1::2].copy_(w)),
    "every other row": lambda e, w: e.a[:2].copy_(w[::2]),
    "grouped by head": lambda e, w: e.a[:, :4].copy_(w.view(4, 2, 3)[..., 1:].reshape(4, 4)),
    "twice": lambda e, w: (e.a.copy_(w), e.a.copy_(w)),
    "moved and cloned": lambda e, w: e.a.copy_(w.to("cpu", copy=True).detach().clone()),
    "changed afterwards": lambda e, w: (e.a.copy_(w), w.zero_()),
    "printed": lambda e, w: (e.a.copy_(w), f"{w} {w.sum():.2f} {e.a!r}"),
    "padded": padded,
    "in columns": in_columns,
    "by a table": by_a_table,
}


@pytest.mark.parametrize("case", DIRECT)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_plain_copies_become_parts(case, mode):
    with mode():
        traced = checked(lambda: Engine(DIRECT[case]))
    assert (traced.staged, traced.ignored) == ({}, [])


def test_a_part_has_the_box_and_a_view_with_split_dims():
    engine = Engine(DIRECT["rows permuted"])
    part = trace(engine.load_weights, SOURCE).parts[0]
    assert (part.key, part.slice, part.tensor.shape) == ("a", sw.Slice([0, 0], [4, 6]), (2, 2, 6))
    assert part.tensor.data_ptr() == engine.a.data_ptr()


def test_a_copy_of_very_many_boxes_is_staged():
    target = torch.zeros(200)

    def load_weights(weights):
        for _, tensor in weights:
            target.copy_(tensor[::2])

    assert "a few boxes" in trace(load_weights, {"a": ("float32", [400])}).staged["a"]


def test_padding_is_listed():
    engine = Engine(padded)
    padding = trace(engine.load_weights, SOURCE).padding
    assert [(view.data_ptr(), value) for view, value in padding] == [
        (engine.zeros[row].data_ptr(), 0) for row in (4, 5)
    ]


def test_a_caller_that_fills_padding_gets_parts_whatever_it_holds():
    engine = Engine(STAGED["padding that changes"])
    traced = trace(engine.load_weights, SOURCE, fills_padding=True)
    [(view, value)] = traced.padding
    assert (traced.staged, view.data_ptr(), value) == ({}, engine.a[3].data_ptr(), 0)
    assert differences(state_of(engine), state_of(Engine())) == []


def through_a_temporary(e, w):
    temporary = torch.zeros(5, 6)
    temporary[1:].copy_(w)
    e.a.copy_(temporary[:4])


def changed_through_an_alias(e, w):
    row = w[0]
    w.mul_(2)
    e.a[0].copy_(row)


def set_data(e, w):
    e.a.data = w


def set_in_the_table(e, w):
    e._parameters["a"] = nn.Parameter(w)


def reallocated(e, w):
    del e.a
    e.register_parameter("a", nn.Parameter(torch.empty(4, 6)))
    e.a.copy_(w)


STAGED = {
    "arithmetic": lambda e, w: e.a.copy_(w + 1),
    "with a constant": lambda e, w: e.a.copy_(w * torch.arange(6)),
    "out": lambda e, w: torch.neg(w, out=e.a.data),
    "gathered": lambda e, w: e.a.copy_(w[[3, 1, 0, 2]]),
    "scattered": lambda e, w: e.a.index_copy_(0, torch.tensor([3, 1, 0, 2]), w),
    "flipped": lambda e, w: e.a.copy_(w.flip(0)),
    "across rows": lambda e, w: e.a[0].copy_(w.flatten()[3:9]),
    "broadcast": lambda e, w: e.a.copy_(w[0]),
    "reinterpreted": lambda e, w: e.a.copy_(w.view(torch.int32)),
    "rounded": lambda e, w: e.a.copy_(w.bfloat16()),
    "cast": lambda e, w: e.narrow.copy_(w),
    "a number": lambda e, w: e.a.fill_(w[1, 1].item()),
    "accumulated": lambda e, w: e.a.add_(w),
    "blended": lambda e, w: e.a.copy_(w + e.a),
    "post-processed": lambda e, w: e.a.data.copy_(w).exp_(),
    "mirrored": lambda e, w: e.narrow.copy_(e.a.copy_(w)),
    "overwritten in part": lambda e, w: (e.a.copy_(w), e.a[1:3].copy_(w[:2])),
    "zeroed first": lambda e, w: (e.zeros.zero_(), e.zeros[:4].copy_(w)),
    "padding that changes": lambda e, w: (e.a[:3].copy_(w[:3]), e.a[3:].zero_()),
    "a side effect": lambda e, w: (e.a.copy_(w), e.wide.mul_(2)),
    "a new parameter": lambda e, w: setattr(e, "a", nn.Parameter(w)),
    "through a temporary": through_a_temporary,
    "changed through an alias": changed_through_an_alias,
    "set data": set_data,
    "set in the table": set_in_the_table,
    "reallocated": reallocated,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", STAGED)
@pytest.mark.parametrize("incremental", [False, True])
def test_anything_else_is_staged_and_spares_the_other_keys(case, incremental):
    traced = checked(lambda: Engine(STAGED[case]), incremental=incremental)
    assert list(traced.staged) == ["a"]
    assert [part.key for part in traced.parts] == ["b", "c"]


def test_a_model_is_restored_when_the_loader_is_not_its_method():
    def loader(engine):
        return lambda weights: engine.load_weights(weights)

    assert list(checked(lambda: Engine(reallocated), loader=loader).staged) == ["a"]


def test_the_reason_names_the_operation():
    traced = trace(Engine(lambda e, w: e.a.copy_(w.exp().neg())).load_weights, SOURCE)
    assert traced.staged == {"a": "the loader calls exp"}


def test_a_single_cast_is_direct_if_asked_for():
    for step in (STAGED["cast"], lambda e, w: e.narrow.copy_(w.to(e.narrow.dtype))):
        assert checked(lambda step=step: Engine(step), cast=True).staged == {}
    for step in (STAGED["rounded"], lambda e, w: e.narrow.copy_(w.half())):
        assert list(checked(lambda step=step: Engine(step), cast=True).staged) == ["a"]


def written_through_numpy(e, w):
    e.a.data.numpy()[:] = 0
    e.a.data.numpy()[:] = w.numpy()


def swallows_errors(e, w):
    try:
        scale = float(w.max())
    except Exception:
        scale = 1
    e.a.copy_(w if scale == 1 else w / scale)


@torch.library.custom_op("shardwire_tests::double", mutates_args=["tensor"])
def double(tensor: torch.Tensor) -> None:
    tensor.mul_(2)


NEED_VALUES = {
    "a branch": lambda e, w: e.a.copy_(w if w.sum() > 0 else -w),
    "a branch on a number": lambda e, w: e.a.copy_(w if w[0, 0].item() > 0 else -w),
    "a look-up": lambda e, w: e.a.copy_({1.0: w}.get(w[0, 0].item(), -w)),
    "a list": lambda e, w: e.a.copy_(torch.tensor(w.tolist())),
    "a tensor of numbers": lambda e, w: e.a.copy_(torch.tensor([w[0, 0].item()])),
    "an array": lambda e, w: e.a.copy_(torch.from_numpy(np.asarray(w))),
    "a mask": lambda e, w: e.a.fill_(len(w[w > 3])),
    "equal": lambda e, w: torch.equal(e.a, w) or e.a.copy_(w),
    "the old values": lambda e, w: e.a.copy_(w if e.a[0, 0] == -1 else w * 2),
    "a copy of the old values": lambda e, w: (e.narrow.copy_(e.a.clone()), e.a.copy_(w)),
    "the new values": lambda e, w: e.wide.fill_(e.a.copy_(w).tolist()[0][0]),
    "a list of the new values": lambda e, w: e.wide.copy_(torch.tensor([e.a.copy_(w)[0, 0]])),
    "a custom operation": lambda e, w: double(e.a.data.copy_(w)),
    "written through numpy": written_through_numpy,
    "swallows errors": swallows_errors,
}


@pytest.mark.parametrize("case", NEED_VALUES)
def test_a_loader_that_looks_at_values_gets_every_key_unless_it_is_incremental(case):
    with pytest.warns(UserWarning, match="every key is staged.*at 'a'") as caught:
        assert list(checked(lambda: Engine(NEED_VALUES[case])).staged) == ["a", "b", "c"]
    assert caught[0].filename == __file__
    traced = checked(lambda: Engine(NEED_VALUES[case]), incremental=True)
    assert (list(traced.staged), traced.untraced, len(traced.parts)) == (["a"], ["a"], 2)


class Fusing(Engine):
    def load_weights(self, weights):
        halves = {}
        for name, tensor in weights:
            if name == "c":
                self.c.copy_(tensor)
                continue
            halves[name] = tensor
            if len(halves) == 2:
                self.wide[:, :6] = torch.cat([halves["a"], halves["b"]])


class Tied(Engine):
    def load_weights(self, weights):
        for name, tensor in weights:
            (self.c if name == "c" else self.a).copy_(tensor)


@pytest.mark.parametrize("engine", [Fusing, Tied])
@pytest.mark.parametrize("incremental", [False, True])
def test_keys_that_meet_reach_the_loader_together(engine, incremental):
    source = {key: SOURCE[key] for key in "acb"}
    assert list(checked(engine, source, incremental=incremental).staged) == ["a", "b"]


def test_a_key_from_a_failed_pull_never_meets_one_from_the_next():
    engine = Fusing()
    traced = trace(engine.load_weights, SOURCE)
    traced.load([("a", -SOURCE["a"])])
    deliver(traced, SOURCE)
    assert identical(engine.wide[:4, :6].data.clone(), SOURCE["a"])
    with pytest.raises(sw.InvalidArgument, match="give 'a' before 'b'"):
        traced.load([("b", SOURCE["b"])])
    with pytest.raises(sw.InvalidArgument, match="'c' is not among"):
        traced.load([("c", SOURCE["c"])])


def test_a_tensor_that_the_loader_keeps_is_its_own():
    engine = Engine(lambda e, w: e.memo.update(a=w))
    traced = trace(engine.load_weights, SOURCE)
    assert traced.staged == {"a": "the loader keeps it"}
    with pytest.raises(sw.Unsupported, match="no values"):
        engine.memo["a"].sum()
    deliver(traced, SOURCE)
    assert identical(engine.memo["a"], SOURCE["a"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("after", "staged"),
    [
        (lambda e: e.narrow.copy_(e.b), ["a", "b"]),
        (lambda e: (e.a.mul_(2), e.b.mul_(2)), ["a", "b"]),
        (lambda e: e.wide.add_(1), ["a"]),
    ],
)
def test_work_after_the_last_key_is_done_once(after, staged):
    assert list(checked(lambda: Engine(STAGED["arithmetic"], after)).staged) == staged


def test_a_loader_with_work_of_its_own_is_called_even_if_all_keys_are_plain():
    assert list(checked(lambda: Engine(after=lambda e: e.wide.add_(1))).staged) == ["c"]


class FallsBack(Engine):
    def load_weights(self, weights):
        weights = dict(weights)
        self.a.copy_(weights["a"] * 2)
        self.b.copy_(weights.get("b", weights["a"]))


class NeedsAll(Engine):
    def load_weights(self, weights):
        weights = dict(weights)
        self.a.copy_(weights["a"] * 2)
        self.b.copy_(weights["b"])


class Counts(Engine):
    def load_weights(self, weights):
        for index, (name, tensor) in enumerate(weights):
            getattr(self, name).copy_(tensor * index if name == "c" else tensor)


@pytest.mark.parametrize("engine", [FallsBack, NeedsAll, Counts])
def test_a_loader_that_would_miss_the_direct_keys_gets_them_all(engine):
    with pytest.warns(UserWarning, match="only some of the keys"):
        assert checked(engine).parts == []


def test_ignored_keys_are_listed():
    for step in (lambda e, w: None, lambda e, w: w.sum(), lambda e, w: e.a[:0].copy_(w[:0])):
        assert checked(lambda step=step: Engine(step)).ignored == ["a"]


def in_a_new_pool(function):
    with ThreadPoolExecutor(2) as pool:
        pool.submit(function).result()


def in_a_new_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


@pytest.fixture
def in_an_old_pool():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda function: pool.submit(function).result()


def test_threads_are_traced_too(in_an_old_pool):
    originals = threading.Thread.start, ThreadPoolExecutor.submit, nn.Module.__setattr__
    for elsewhere in (in_a_new_pool, in_a_new_thread, in_an_old_pool):

        def plain(e, w, elsewhere=elsewhere):
            elsewhere(lambda: e.a.data[:2].copy_(w[2:]))

        def doubled(e, w, elsewhere=elsewhere):
            e.a.copy_(w)
            elsewhere(lambda: e.a.data.mul_(2))

        assert checked(lambda: Engine(plain)).staged == {}
        assert list(checked(lambda: Engine(doubled)).staged) == ["a"]
    assert originals == (threading.Thread.start, ThreadPoolExecutor.submit, nn.Module.__setattr__)


def test_a_key_that_goes_to_an_unknown_thread_is_staged():
    tasks, results = queue.Queue(), queue.Queue()

    def serve():
        for task in iter(tasks.get, None):
            try:
                results.put(task())
            except Exception as error:
                results.put(error)

    def step(e, w):
        tasks.put(lambda: e.a.data.copy_(w))
        results.get()

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        assert "on a thread" in checked(lambda: Engine(step), incremental=True).staged["a"]
    finally:
        tasks.put(None)
        thread.join()


def test_a_loader_that_leaves_its_threads_running_is_refused():
    with ThreadPoolExecutor(1) as pool:
        engine = Engine(lambda e, w: pool.submit(lambda: (time.sleep(0.3), e.a.data.zero_())))
        with pytest.raises(sw.Unsupported, match="before its threads"):
            trace(engine.load_weights, SOURCE)
    assert differences(state_of(engine), state_of(Engine())) == []


def test_a_loaders_own_error_names_the_key():
    engine = Engine(STAGED["a new parameter"])
    for keys in ({"d": SOURCE["a"]}, {"b": SOURCE["a"].T}):
        with pytest.raises(sw.InvalidArgument, match=f"failed at '{next(iter(keys))}'"):
            trace(engine.load_weights, {"a": SOURCE["a"], **keys})
        assert differences(state_of(engine), state_of(Engine())) == []


def test_written_has_the_views_of_direct_and_staged_keys():
    def step(e, w):
        e.wide.zero_()
        e.wide[:4, :6] = w * 2

    engine = Engine(step)
    written = trace(engine.load_weights, SOURCE).written
    expected = [engine.wide[:4, :6], engine.b, engine.c]
    assert [(view.data_ptr(), view.shape) for view in written] == [
        (view.data_ptr(), view.shape) for view in expected
    ]


@pytest.mark.parametrize(
    ("make", "staged_bytes"),
    [
        (lambda: Engine(DIRECT["transposed"]), 0),
        (lambda: Engine(DIRECT["interleaved"]), 0),
        (lambda: Engine(STAGED["cast"]), 96),
        (lambda: Engine(STAGED["post-processed"]), 96),
        (lambda: Engine(set_data), 96),
        (Fusing, 192),
    ],
)
def test_a_pull_gives_what_the_loader_gives(volume, client, make, staged_bytes):
    engine, reference, traces = make(), make(), []

    def choose(keys):
        traces.append(trace(engine.load_weights, keys, cast=True))
        return traces[-1].destinations

    source = {key: tensor.clone() for key, tensor in SOURCE.items()}
    share = volume.share("m", source)
    policy = client.subscribe(
        "m", sw.ForKeys(choose), cast=True, load=lambda group: traces[-1].load(group)
    )
    for version in (1, 2):
        with share.update(version), torch.no_grad():
            for tensor in source.values():
                tensor *= -1.37
            reference.load_weights((key, tensor.clone()) for key, tensor in source.items())
        assert policy.pull(version=version).staged_bytes == staged_bytes
        assert differences(state_of(engine), state_of(reference)) == []
    assert len(traces) == 1


def test_keys_come_by_hand_or_from_a_listing(volume, client):
    volume.share("run/m", SOURCE).publish(1)
    by_hand = {"a": ("fp32", [4, 6]), "b": (torch.float32, (4, 6)), "c": np.zeros(6, "float32")}
    for keys in (by_hand, by_hand.items(), client.list("run/m/")):
        engine = Engine()
        client.subscribe("run/m", trace(engine.load_weights, keys).parts).pull()
        assert all(identical(getattr(engine, key).data, SOURCE[key]) for key in SOURCE)


@pytest.mark.parametrize(
    ("loader", "keys", "message"),
    [
        (Engine(), SOURCE, "not the model"),
        (None, SOURCE, "must be a function"),
        (list, ["a"], "keys must map"),
        (list, {"a": (4, 6)}, "'a'.*not a dtype"),
        (list, {"a": "float32"}, r"'a'.*\(dtype, shape\)"),
        (list, {"a": ("float32", [-1])}, "'a'.*negative"),
        (list, [("a", SOURCE["a"])] * 2, "twice"),
    ],
)
def test_bad_arguments_are_refused(loader, keys, message):
    with pytest.raises(sw.InvalidArgument, match=message):
        trace(loader, keys)


def random_shape(rng, count):
    shape = []
    while count > 1 and len(shape) < 3:
        shape.append(rng.choice([size for size in range(1, count + 1) if count % size == 0]))
        count //= shape[-1]
    return [*shape, count]


def random_step(rng, tensor):
    dim = rng.randrange(tensor.dim())
    start = rng.randrange(tensor.shape[dim])
    length = rng.randint(1, tensor.shape[dim] - start)
    order, shape = rng.sample(range(tensor.dim()), tensor.dim()), random_shape(rng, tensor.numel())
    steps = [
        lambda t: t.narrow(dim, start, length),
        lambda t: t.select(dim, start).unsqueeze(0),
        lambda t: t.permute(order),
        lambda t: t.reshape(shape),
        lambda t: t.contiguous(),
        lambda t: t.clone(),
        lambda t: t[::2],
        lambda t: t.expand(2, *t.shape),
        lambda t: t.unfold(dim, length, 1),
        lambda t: t + 1,
    ]
    return rng.choices(steps, [6, 2, 6, 6, 2, 2, 1, 0.3, 0.3, 0.3])[0](tensor)


class RandomEngine(nn.Module):
    """Copies random views of each key to random views of one buffer, which sometimes overlap."""

    def __init__(self, seed):
        super().__init__()
        self.seed = seed
        self.register_buffer("memory", torch.zeros(4096))

    def load_weights(self, weights):
        for name, tensor in weights:
            rng = random.Random(f"{self.seed} {name}")
            for _ in range(rng.randint(0, 5)):
                tensor = random_step(rng, tensor)
            order = rng.sample(range(tensor.dim()), tensor.dim())
            strides, stride = [0] * tensor.dim(), rng.choice([1, 1, 2])
            for dim in order:
                strides[dim] = stride
                stride *= tensor.shape[dim] + (rng.random() < 0.3)
            offset = rng.choice([rng.randrange(8), rng.randrange(2048)])
            if offset + stride <= len(self.memory):
                self.memory.as_strided(tensor.shape, strides, offset).copy_(tensor)


@pytest.mark.filterwarnings("error")
def test_random_loaders():
    direct = staged = split = 0
    for seed in range(300):
        rng = random.Random(seed)
        shapes = [random_shape(rng, rng.choice([12, 24, 36, 48])) for _ in range(3)]
        source = {str(n): numbered(*shape, start=100 * n).float() for n, shape in enumerate(shapes)}
        traced = checked(lambda seed=seed: RandomEngine(seed), source, incremental=seed % 2 == 0)
        direct, staged = direct + len(traced.parts), staged + len(traced.staged)
        split += sum(part.tensor.shape != part.slice.shape for part in traced.parts)
    assert direct > 300
    assert staged > 100
    assert split > 20


def test_random_loaders_through_real_pulls(volume, client):
    shapes = {"0": (4, 6), "1": (2, 3, 8), "2": (36,)}
    source = {key: numbered(*shape, start=100 * int(key)).float() for key, shape in shapes.items()}
    volume.share("m", source).publish(1)
    for seed in range(100):
        engine, reference = RandomEngine(seed), RandomEngine(seed)
        traced = trace(engine.load_weights, source)
        with client.subscribe("m", traced.destinations, load=traced.load) as policy:
            policy.pull()
        reference.load_weights(source.items())
        assert torch.equal(engine.memory, reference.memory), seed


def test_many_keys_are_quick():
    stacks = torch.empty(60, 300, 4, 8).unbind()
    keys = {f"{n // 300}.{n % 300}": ("float32", (8, 8)) for n in range(18_000)}

    def load_weights(weights):
        for name, tensor in weights:
            layer, expert = map(int, name.split("."))
            stacks[layer].data[expert].copy_(tensor.narrow(0, 4, 4))

    start = time.process_time()
    assert len(trace(load_weights, keys).parts) == len(keys)
    assert time.process_time() - start < 15
