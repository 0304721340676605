"""A donated cache grows in place, and no other array ever sees that."""

import copy

import numpy as np
import onnx.parser
import pytest

import onnxcl
from onnxcl.engine.planner import Planner
from onnxcl.graph.dims import evaluate
from onnxcl.graph.dtypes import round_to_bfloat16
from onnxcl.models import decoders
from onnxcl.runtime.array import check_alive
from tests.backends import on_backends
from tests.generation import tiny
from tests.operators.packing import normal, run_reference
from tests.support import assert_close, open_session, run_onnxruntime

slow = pytest.mark.slow


def parse(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 24, "com.microsoft": 1]> test {graph}')


def appending(axis=1, more="", outputs="present"):
    inputs = "float[a, b, c] past, float[d, e, f] new"
    return parse(f"({inputs}) => ({outputs}) {{ present = Concat<axis={axis}>(past, new) {more} }}")


def on_host(results):
    return [x.numpy() for x in results.values()]


def is_in_place(session, feed, name="past", result="present"):
    """After a first call, which makes room."""
    cache = session.execute(feed, donate=[name])[result]
    memory = check_alive(cache)
    return check_alive(session.execute(feed | {name: cache}, donate=[name])[result]) is memory


@pytest.fixture
def compiled(monkeypatch):
    """An entry for each stage that is compiled."""
    entries, build = [], Planner._build
    monkeypatch.setattr(Planner, "_build", lambda *given: entries.append(given[0]) or build(*given))
    return entries


FEED = {"past": normal(2, 3, 16), "new": normal(2, 1, 16)}
JOINED = np.concatenate(list(FEED.values()), 1)


@on_backends("cpu", slow=["gpu", "pocl cpu", "pocl gpu"])
@pytest.mark.parametrize("axis", [pytest.param(0, marks=slow), 1, pytest.param(-1, marks=slow)])
def test_a_concat_grows_in_place_and_moves_only_when_its_room_is_full(options, axis):
    def piece(count, seed):
        return np.moveaxis(normal(count, 2, 16, seed=seed), 0, axis)

    session, expected = open_session(appending(axis), **options), piece(2, 0)
    cache, moves = onnxcl.to_device(expected, session.device), []
    for seed, count in enumerate([248, *[1] * 9, 16, 300]):
        memory, new = check_alive(cache), piece(count, seed)
        cache = session.execute({"past": cache, "new": new}, donate=["past"])["present"]
        expected = np.concatenate([expected, new], axis)
        moves += [expected.shape[axis]] * (check_alive(cache) is not memory)
    assert_close([cache.numpy()], [expected], 0)
    assert moves == [250, 257, 575]


def test_nothing_may_be_added_to_a_cache():
    session = open_session(appending())
    for past, new in [((2, 3, 16), (2, 0, 16)), ((2, 0, 16), (2, 0, 16)), ((0, 3, 16), (0, 1, 16))]:
        feed = {"past": normal(*past), "new": normal(*new)}
        assert_close(on_host(session.execute(feed, donate=["past"])), [np.concatenate(list(feed.values()), 1)], 0)


def test_large_positions_get_little_room():
    session, feed = open_session(appending(0)), {"past": normal(1, 512, 1024), "new": normal(1, 512, 1024, seed=1)}
    result = session.execute(feed, donate=["past"])["present"]
    assert check_alive(result).buffer.size <= 2**26
    assert_close([result.numpy()], [np.concatenate(list(feed.values()))], 0)


def test_a_donated_array_says_so_when_it_is_used_again():
    session, past = open_session(appending()), onnxcl.to_device(FEED["past"])
    result = session.execute(FEED | {"past": past}, donate=["past", "past"])
    for use in (past.numpy, past.wait, lambda: session.execute(FEED | {"past": past}, donate=["past"])):
        with pytest.raises(onnxcl.InputError, match="was donated"):
            use()
    assert_close(on_host(result), [JOINED], 0)


def test_a_cache_may_be_read_kept_or_lent_between_calls():
    session, other = open_session(appending()), open_session(appending())
    cache, expected = session.execute(FEED, donate=["past"])["present"], JOINED
    assert_close([FEED["past"]], [normal(2, 3, 16)], 0)
    between = [
        lambda: [cache.numpy()],
        lambda: [session.execute(FEED | {"past": cache})["present"].numpy()[:, :-1]],
        lambda: [other.run(None, FEED | {"past": cache})[0][:, :-1]],
        lambda: [y[0][:, :-1] for y in other.stream([FEED | {"past": cache}])],
    ]
    for seed, read in enumerate(between):
        assert_close(read(), [expected], 0)
        new = normal(2, 1, 16, seed=seed + 1)
        cache = (session, other)[seed % 2].execute({"past": cache, "new": new}, donate=["past"])["present"]
        expected = np.concatenate([expected, new], 1)
    assert_close([cache.numpy()], [expected], 0)


def test_a_stream_may_return_a_cache_that_has_room():
    cache = open_session(appending()).execute(FEED, donate=["past"])["present"]
    session = open_session(parse("(float[a, b, c] past) => (past) { unused = Neg(past) }"))
    assert_close(next(session.stream([{"past": cache}])), [JOINED], 0)


def overwriting(more="", outputs="present", mode="linear"):
    inputs = "float[a, b, c] past, float[a, e, c] new, int64[a] at, float[f, g, h] other"
    return parse(
        f'({inputs}) => ({outputs}) {{ present = TensorScatter<axis=1, mode="{mode}">(past, new, at) {more} }}'
    )


OVERWRITTEN = FEED | {"at": np.array([2, 0]), "other": normal(2, 3, 16, seed=1)}


@on_backends("cpu", slow=["gpu", "pocl gpu"])
@pytest.mark.parametrize("mode", ["linear", pytest.param("circular", marks=slow)])
def test_a_scatter_writes_in_place(options, mode):
    model = overwriting(mode=mode)
    feed = OVERWRITTEN | ({"new": normal(2, 2, 16), "at": np.array([2, 7])} if mode == "circular" else {})
    session = open_session(model, **options)
    assert_close(on_host(session.execute(feed, donate=["past"])), run_reference(model, feed), 0)
    assert is_in_place(session, feed)
    if mode == "linear":
        with pytest.raises(onnxcl.InputError, match="out of range"):
            on_host(session.execute(feed | {"at": np.array([0, 3])}, donate=["past"]))


ALSO = {
    "read": ("y = Sub(present, past)", "present, y"),
    "returned twice": ("y = Identity(present)", "present, y"),
    "returned as it was": ("", "present, past"),
    "written twice": ("y = TensorScatter<axis=1>(past, new)", "present, y"),
    "written again": ("y = TensorScatter<axis=1>(present, new)", "present, y"),
    "joined to itself": ("y = Concat<axis=1>(other, other)", "present, y"),
    "read in a later stage": ("i = NonZero(new)  n = Size(i)  f = Cast<to=1>(n)  y = Mul(past, f)", "present, y"),
    "read by the host": ("s = SequenceConstruct(past, new)  y = ConcatFromSequence<axis=1>(s)", "present, y"),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=() if n < 3 else slow) for n, x in enumerate(ALSO)])
def test_a_cache_that_has_another_use_gives_the_same_results(name):
    model = overwriting(*ALSO[name])
    session, expected = open_session(model), run_reference(model, OVERWRITTEN)
    feed = {name: onnxcl.to_device(x) for name, x in OVERWRITTEN.items()}
    results = session.execute(feed, donate=["past", "other"])
    # Overwriting one result must leave the others as they are.
    again = OVERWRITTEN | {"past": results.pop("present"), "new": normal(2, 1, 16, seed=2)}
    assert_close([again["past"].numpy()], expected[:1], 0)
    open_session(overwriting()).execute(again, donate=["past"])["present"].wait()
    assert_close(on_host(results), expected[1:], 0)


def test_an_array_under_two_names_or_on_shared_memory_is_not_overwritten():
    model = overwriting("y = Sub(present, other)", "present, y, other")
    session, expected = open_session(model), run_reference(model, OVERWRITTEN | {"other": FEED["past"]})
    past = onnxcl.to_device(FEED["past"])
    results = session.execute(OVERWRITTEN | {"past": past, "other": past}, donate=["past"])
    assert_close(on_host(results), expected, 0)
    alias = results["other"]  # an input that is returned keeps its memory
    assert_close(on_host(session.execute(OVERWRITTEN | {"past": alias, "other": past}, donate=["past"])), expected, 0)
    assert_close([past.numpy()], [FEED["past"]], 0)


@slow
def test_a_cache_grows_in_place_in_a_later_stage():
    model = parse("""(float[a, b, c] past, float[d, e, f] new, bool[e] keep) => (present) {
        kept = Compress<axis=1>(new, keep)  present = Concat<axis=1>(past, kept)
    }""")
    session, feed = open_session(model), FEED | {"new": normal(2, 3, 16, seed=1), "keep": np.array([True, False, True])}
    assert_close(on_host(session.execute(feed, donate=["past"])), run_reference(model, feed), 0)
    assert is_in_place(session, feed)


def test_a_cache_grows_in_place_inside_a_branch():
    model = parse("""(float[a, b, c] past, float[d, e, f] new, bool is_cached) => (present) {
        present = If(is_cached) <
            then_branch = cached () => (longer) { longer = Concat<axis=1>(past, new) },
            else_branch = first () => (same) { same = Identity(new) }>
    }""")
    session, feed = open_session(model), FEED | {"is_cached": np.array(True)}
    assert_close(on_host(session.execute(feed, donate=["past"])), [JOINED], 0)
    assert_close(on_host(session.execute(feed | {"is_cached": np.array(False)}, donate=["past"])), [FEED["new"]], 0)
    assert is_in_place(session, feed)


@slow
def test_a_loop_does_not_overwrite_what_each_iteration_reads():
    model = parse("""(float[a, b, c] past, float[d, e, f] new, int64 count, bool go) => (all) {
        all = Loop(count, go) <body = body (int64 i, bool on) => (bool more, float[a, g, c] present) {
            f = Cast<to=1>(i)  shifted = Add(new, f)  present = Concat<axis=1>(past, shifted)
            two = Constant<value_int=2>()  more = Less(i, two)
        }>
    }""")
    feed = FEED | {"count": np.array(9), "go": np.array(True)}
    results = open_session(model).execute(feed | {"past": onnxcl.to_device(FEED["past"])}, donate=["past"])
    assert_close(
        on_host(results), [np.stack([np.concatenate([FEED["past"], FEED["new"] + n], 1) for n in range(3)])], 0
    )


@pytest.mark.parametrize("way", ["cache", "file"])
def test_a_stored_plan_still_writes_in_place(compiled, tmp_path, monkeypatch, way):
    onnx.save(appending(), model := tmp_path / "model.onnx")
    first = open_session(model)
    assert is_in_place(first, FEED)
    if way == "file":
        first.save(model := tmp_path / "saved.onnxcl")
        monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path / "cache"))
    compiled.clear()
    second = open_session(model)
    assert is_in_place(second, FEED) and not compiled
    assert_close(on_host(second.execute(FEED, donate=["past"])), [JOINED], 0)
    assert_close(second.run(None, FEED), [JOINED], 0)


ATTENTION = {
    "Attention": 'Attention<is_causal=1, q_num_heads=2, kv_num_heads=2>(x, x, x, "", key, value)',
    "MultiHeadAttention": """com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(
        x, x, x, "", "", "", key, value
    )""",
}


@slow
@on_backends()
@pytest.mark.parametrize("op", ATTENTION)
def test_attention_operators_grow_their_caches_in_place(options, op, compiled):
    model = parse(f"""(float[1, t, 32] x, float[1, 2, p, 16] key, float[1, 2, p, 16] value) => (y, keys, values) {{
        y, keys, values = {ATTENTION[op]}
    }}""")
    session, ours = open_session(model, **options), dict.fromkeys(["key", "value"], normal(1, 2, 0, 16))
    theirs = ours
    for seed, tokens in enumerate([5, 1, 1, 248, 1, 1, 2, 1]):
        feed = {"x": normal(1, tokens, 32, seed=seed)}
        memory = check_alive(ours["key"]) if seed == 2 else None
        y, *cache = session.execute(feed | ours, donate=ours).values()
        expected, *rest = run_onnxruntime(model, feed | theirs)
        assert_close([y.numpy()], [expected])
        ours, theirs = (dict(zip(ours, some, strict=True)) for some in (cache, rest))
        assert memory in (None, check_alive(ours["key"]))
    assert_close(on_host(ours), theirs.values(), 0)
    assert len(compiled) <= 2


SIZES = decoders.Sizes(
    layers=2, width=128, heads=4, kv_heads=2, head_size=32, hidden=256, vocabulary=320, positions=600
)


def converse(session, model, texts, tolerance):
    """Each text is the numbers of tokens in its calls."""
    ports = [x for x in model.graph.input if x.name.startswith("past")]
    heads, size = (1, tiny.WIDTH) if model.graph.name == "tiny" else (SIZES.kv_heads, SIZES.head_size)
    empty = np.zeros((1, heads, 0, size), onnx.helper.tensor_dtype_to_np_dtype(ports[0].type.tensor_type.elem_type))
    for counts in texts:
        ours = theirs = {x.name: empty for x in ports}
        for end, count in zip(np.cumsum(counts), counts, strict=True):
            places = np.arange(end - count, end)[None]
            feed = {"input_ids": places * 7 % 50, "attention_mask": np.ones((1, end), np.int64), "position_ids": places}
            feed = {x.name: feed[x.name] for x in model.graph.input if x.name in feed}
            logits, *cache = session.execute(feed | ours, donate=ours).values()
            expected, *rest = run_onnxruntime(model, feed | theirs)
            assert_close([logits.numpy()], [expected], tolerance)
            ours, theirs = (dict(zip(ours, some, strict=True)) for some in (cache, rest))
        assert_close(on_host(ours), theirs.values(), tolerance)


TEXTS = [[1, 1, 2, 1], [9, 1, 3, 243, 1, 1], [2, 2, 4, 8, 1], [300, 1]]
FORMS = {
    "4 bits": (decoders.Format(block_size=32), 1e-4),
    "float32": (decoders.FLOAT32, 1e-4),
    "float16": (decoders.FLOAT16, 1e-2),
    "4 bits and float16": (decoders.INT4_GPU, 1e-2),
}


@on_backends("cpu", "gpu")
def test_a_decoder_compiles_twice_and_keeps_one_copy_of_its_packed_weights(options, compiled):
    model = decoders.decoder(SIZES, FORMS["4 bits"][0])
    session = open_session(model, **options)
    converse(session, model, TEXTS, 1e-4)
    assert len(compiled) <= 2
    assert device_bytes(session) <= 1.15 * sum(len(x.raw_data) for x in model.graph.initializer)

    # Beyond the weights, a token's launches touch the cache once, and little else.
    (call,) = session._latest
    moved = sum(evaluate(launch.traffic, call.sizes) for launch in call.variant.executable.plan.launches)
    cache = SIZES.layers * 2 * SIZES.kv_heads * 301 * SIZES.head_size * 4
    assert moved < 1.5 * device_bytes(session) + 1.2 * cache


def device_bytes(session):
    return sum(weight.buffer.size for weight in session._runners[0]._engine._weights.values())


@slow
@on_backends(slow=["cpu", "gpu"])
@pytest.mark.parametrize("form", list(FORMS)[1:])
def test_other_decoders_do_so_too_with_a_prompt_first(options, form, compiled):
    model = decoders.decoder(SIZES._replace(has_bias=True), FORMS[form][0])
    session = open_session(model, **options)
    converse(session, model, TEXTS[::-1], FORMS[form][1])
    assert len(compiled) <= 2
    if options["backend"] == "gpu" or "4 bits" in form:
        assert device_bytes(session) <= 1.15 * sum(len(x.raw_data) for x in model.graph.initializer)


@slow
@pytest.mark.parametrize(
    ("form", "precision"), [("float32", "fp16"), ("float16", "fp32"), ("4 bits and float16", "fp16")]
)
def test_a_decoder_agrees_on_tensor_cores(form, precision):
    model = decoders.decoder(SIZES._replace(layers=1), FORMS[form][0])
    session = open_session(model, "pocl", precision, backend="gpu", units=frozenset({"emulated"}))
    converse(session, model, [[260, 1, 3]], 1e-2)


@slow
@on_backends(slow=["cpu", "gpu"])
@pytest.mark.parametrize("first", range(3))
def test_a_plain_export_compiles_twice_whichever_call_is_first(options, first, compiled):
    model = copy.deepcopy(tiny.decoder())
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "sequence"  # as older exports label the mask
    converse(open_session(model, **options), model, TEXTS[first:] + TEXTS[:first], 1e-4)
    assert len(compiled) <= 2


@slow
@pytest.mark.parametrize("threads", [1, None])
def test_a_cpu_runs_a_tokens_layers_as_relays(threads):
    model = decoders.decoder(SIZES, FORMS["4 bits"][0])
    session = onnxcl.InferenceSession(model, threads=threads, fallback="error")
    converse(session, model, [[9, *[1] * 20]], 1e-4)
    assert session.stats().launches <= SIZES.layers + 1


@pytest.mark.parametrize(("odd_one", "item_bytes"), [(1.0, 2), (1 + 2**-20, 4)])
def test_a_cpu_keeps_a_decoders_weights_as_bfloat16_only_if_that_loses_nothing(odd_one, item_bytes):
    table = round_to_bfloat16(normal(4096, 16))
    table[-1, -1] = odd_one
    model = parse("""(float[a, b, c] past, int64[d, e] tokens) => (present, new, logits) {
        new = Gather(table, tokens)  present = Concat<axis=1>(past, new)
        turned = Transpose(table)  logits = MatMul(new, turned)
    }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    session, feed = open_session(model, device="cpu"), {"past": FEED["past"], "tokens": np.array([[3], [4095]])}
    results = on_host(session.execute(feed, donate=["past"]))
    assert_close(results, run_onnxruntime(model, feed))
    assert results[1].tobytes() == table[feed["tokens"]].tobytes()
    [(_, stage)] = session._runners[0].stages()
    assert {x.itemsize for x in stage.executable.plan.weights if x.size >= table.size} == {item_bytes}
