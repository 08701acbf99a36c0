"""`flash_attn_with_kvcache`, and pages in the varlen function."""

import os
import random

import pytest
import torch
from caches import FP8, Batch
from conftest import needs_gpu
from helpers import assert_equal, int32

import tlx_kernels
from tlx_kernels import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from tlx_kernels.selftest._reference import dense, rotate

pytestmark = pytest.mark.usefixtures("poisoned")

SEEDS = int(os.environ.get("TLX_CACHE_SEEDS", "4"))


def draw(seed, device):
    """A batch of empty and very unequal sequences, and the options of a call on it."""
    rng, longest = random.Random(seed), 600 if device == "cpu" else 20_000
    group, count = [1, 5, 7, 64][seed % 4], rng.randint(1, 3 if device == "cpu" else 40)
    keys = [rng.choice([0, rng.randint(1, 70), rng.randint(1, longest)]) for _ in range(count)]
    drafts = [rng.randint(1, 2 if group == 64 and device == "cpu" else 8) for _ in range(count + 1)]
    kv_heads, dim = rng.choice([1, 2] if device == "cpu" else [1, 2, 3, 8]), rng.choice([64, 128])
    batch = Batch(
        device,
        [longest, *keys],
        rng.choice([drafts, drafts[0]]),
        (group * kv_heads, kv_heads),
        (rng.choice([dim, dim, dim - 16, 2 * dim]),) * 2,
        rng.choice([1, 3, 16, 64, 256]),
        rng.choice([torch.bfloat16, torch.float16]),
        is_fp8=rng.random() < 0.3,
        layout=rng.choice(["sglang", "vllm"]),
    )
    slopes = torch.rand(count + 1, group * kv_heads, device=device) / 8
    options = [{}, {"window": (rng.randint(0, 300), None)}, {"softcap": 3.0}]
    options += [{"alibi_slopes": slopes}, {"batch_invariant": True}, {}]
    return batch, {"causal": rng.random() < 0.8, **rng.choice(options)}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_sweep(device, seed):
    batch, options = draw(seed, device)
    batch.check(**options)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_sweep_of_calls_too_short_to_balance(device, seed):
    rng, group = random.Random(seed), [1, 5, 7, 16][seed % 4]
    longest = rng.randint(1, 600 if device == "cpu" else 1500)
    batch = Batch(
        device,
        [longest, *(rng.choice([0, rng.randint(1, longest)]) for _ in range(rng.randint(0, 2)))],
        rng.randint(1, min(8, 16 // group)),
        (group, 1) if device == "cpu" else (8 * group, 8),
        (rng.choice([96, 128]),) * 2,
        rng.choice([1, 3, 16, 64, 256]),
        rng.choice([torch.bfloat16, torch.float16]),
        is_fp8=seed % 3 == 1,
        layout=rng.choice(["sglang", "vllm"]),
    )
    batch.check(causal=rng.random() < 0.8, window=(rng.choice([None, None, 300]), None))


@pytest.mark.parametrize(("queries", "heads", "dim"), [(1, 4, 64), (3, 8, 64), (3, 2, 128)])
def test_a_tile_in_many_pieces_is_joined_up_a_tree(queries, heads, dim):
    with tlx_kernels.simulate("sm_90a", sm_count=18, seed=1):
        Batch("cpu", [3500], queries, (heads, 1), (dim, dim)).check(causal=True)


def test_more_sequences_than_a_warp_has_lanes(any_device):
    Batch(any_device, [it % 5 for it in range(40)], [1, 0] * 20, dims=(64, 64)).check()


@pytest.mark.parametrize(("page", "softcap"), [(16, 0.0), (64, 0.0), (32, 3.0), (5, 0.0)])
def test_a_batch_that_mixes_prefill_and_decode(device, page, softcap):
    batch = Batch(device, [70, 205, 0, 33], [1, 70, 1, 2], (2, 1), page=page, layout="vllm")
    batch.check(causal=True, softcap=softcap)


def test_pages_before_the_window_may_be_given_away(device):
    batch = Batch(device, [200, 200], [1, 70], (2, 1))
    table = batch.table.clone()
    table[0, :11], table[1, :6] = -1, -1
    results = batch.attend(causal=True, window_size=(20, -1), block_table=table)
    for sequence in 0, 1:
        batch.judge(results, sequence, causal=True, window=(20, None))


@pytest.mark.parametrize("queries", [2, 70])
def test_chunks_and_sinks(any_device, queries):
    batch, sinks = Batch(any_device, [151], queries, (2, 1)), torch.tensor([3.0, -1.0])
    results = batch.attend(causal=True, attention_chunk=50, sinks=sinks.to(any_device))
    chunk = torch.arange(151, device=any_device) // 50

    def sunk(q, k, v):
        out, lse = dense(q, k, v, causal=True, visible=chunk[-queries:, None] == chunk)
        whole = torch.logaddexp(lse, sinks.to(lse)[:, None])
        return out * (lse - whole).exp().T[..., None].to(out), whole

    batch.judge(results, 0, reference=sunk)


@pytest.mark.parametrize(
    ("interleaved", "causal", "is_fp8"), [(True, True, False), (False, False, False), (0, 1, True)]
)
def test_an_append_with_rotary_crosses_a_page(device, interleaved, causal, is_fp8):
    batch = Batch(device, [14, 0, 40], 3, (4, 2), is_fp8=is_fp8, room=3)
    new, angles = batch.random(2, 3, 3, 2, 128), torch.randn(43, 24, device=device)
    cos, sin = angles.cos().to(batch.dtype), angles.sin().to(batch.dtype)
    before = batch.k.view(torch.uint8).clone()
    results = batch.attend(
        k=new[0], v=new[1], rotary_cos=cos, rotary_sin=sin, rotary_interleaved=interleaved,
        causal=causal,
    )  # fmt: skip

    def turned(x, positions):
        tables = torch.cat([sin, cos], -1)[positions].float()
        return torch.cat([rotate(x[..., :48].float(), tables, interleaved), x[..., 48:]], -1)

    for sequence, keys in enumerate(batch.keys):
        own = [keys, keys + 1, keys + 2]
        factors = [it[sequence, :, None] for it in batch.descales.values()] or [1, 1]
        expected = turned(new[0, sequence], own) / factors[0], new[1, sequence].float() / factors[1]
        for pool, vectors in zip((batch.k, batch.v), expected, strict=True):
            written = batch.read(pool, sequence, keys, 3)
            assert_equal([written.float()], [vectors.to(pool.dtype).float()])
        q = turned(batch.q[sequence], own if causal else [keys] * 3).to(batch.dtype)
        batch.judge(results, sequence, q, (0, keys + 3), causal=bool(causal))
    assert (batch.k.view(torch.uint8) != before).flatten(2).any(-1).sum() == 9


def test_a_jagged_append_and_an_idle_sequence(any_device):
    batch = Batch(any_device, [5, 0, 31], [2, 1, 4], room=4)
    batch.table[1] = -1
    new, offsets = batch.random(2, 7, 1, 128), int32([0, 2, 3, 7], any_device)
    lengths = int32([5, -1, 31], any_device)
    results = batch.attend(
        k=new[0], v=new[1], cu_seqlens_k_new=offsets, cache_seqlens=lengths, causal=True
    )
    assert_equal([batch.read(batch.v, 2, 31, 4)], [new[1, 3:]])
    for sequence, keys in enumerate([7, 0, 35]):
        batch.judge(results, sequence, cells=(0, keys), causal=True)


@pytest.mark.parametrize(("queries", "padding", "dim"), [(2, [7, 0], 59), (70, None, 64)])
def test_a_dense_cache_with_rows_and_padding(any_device, queries, padding, dim):
    batch = Batch(any_device, [100, 90], queries, (2, 2), (dim, dim), page=120)
    new = batch.random(2, 2, 1, 2, dim)
    leftpad = padding and int32(padding, any_device)
    own = {"block_table": None, "cache_batch_idx": batch.table[:, 0], "cache_leftpad": leftpad}
    results = batch.attend(k=new[0], v=new[1], causal=True, **own)
    for sequence, (first, keys) in enumerate(zip(padding or [0, 0], batch.keys, strict=True)):
        assert_equal([batch.read(batch.k, sequence, keys, 1)], [new[0, sequence]])
        batch.judge(results, sequence, cells=(first, keys + 1), causal=True)


def test_one_length_for_all_and_spare_rows(any_device):
    q, k = (torch.randn(it, device=any_device).bfloat16() for it in ([2, 1, 2, 64], [3, 9, 1, 64]))
    found = flash_attn_with_kvcache(q, k, k, cache_seqlens=5)
    assert_equal([found], [flash_attn_with_kvcache(q, k[:2, :5], k[:2, :5])])


@pytest.mark.parametrize("heads", [16, 20])
def test_absorbed_mla(device, heads):
    batch = Batch(device, [330, 9], 1, (heads, 1), (576, 512), 64, layout="latent")
    results = batch.check()
    q, qv, k = batch.q[..., 512:], batch.q[..., :512], batch.k[..., 512:]
    arguments = batch.arguments(qv=qv, return_softmax_lse=True)
    assert_equal(flash_attn_with_kvcache(q, k, batch.v, **arguments), results)


@pytest.mark.parametrize(
    ("keys", "queries", "heads", "page", "options"),
    [
        ([700, 0, 9], 1, 128, 64, {}),
        ([150, 70], 5, 16, 1, {"causal": True}),
        ([300, 2, 64], [3, 0, 1], 40, 16, {"causal": True, "window": (100, 0)}),
        ([300, 2, 64], [3, 0, 1], 40, 32, {"causal": True, "window": (100, 0)}),
        ([2100, 5], 1, 24, 256, {"batch_invariant": True}),
        ([90], 1, 32, 64, {"softcap": 30.0}),
    ],
)
def test_absorbed_mla_with_many_rows(device, keys, queries, heads, page, options):
    Batch(device, keys, queries, (heads, 1), (576, 512), page, layout="latent").check(**options)


def test_a_head_dim_of_512(device):
    Batch(device, [170, 3], 2, (4, 1), (512, 512)).check(causal=True)


def test_queries_beyond_float16_on_an_fp8_cache(any_device):
    batch = Batch(any_device, [50, 50], is_fp8=True)
    for sequence, factor in enumerate([2.0**40, 2.0**-40]):
        batch.q[sequence] *= factor
        batch.descales["k_descale"][sequence] /= factor
    batch.check()


@pytest.mark.parametrize(("queries", "is_latent"), [(2, False), ([1, 3, 1], False), (1, True)])
def test_a_shared_prefix_is_read_from_the_first_sequence(device, queries, is_latent):
    prefix = (1216 if is_latent else 96) if device == "cpu" else 32768
    # The latent prefix has the rows for a kernel with larger tiles than its sequences have.
    sizes = {"heads": (16, 1), "dims": (576, 512), "layout": "latent"}
    sizes = sizes if is_latent else {"heads": (4, 2)}
    batch = Batch(device, [prefix + it for it in (40, 3, 17)], queries, **sizes)
    batch.table[1:, : prefix // 16] = batch.table[0, : prefix // 16]
    table = batch.table.clone()
    table[1:, : prefix // 16] = -1
    results = batch.attend(causal=True, shared_prefix=prefix, block_table=table)
    for sequence in range(3):
        batch.judge(results, sequence, causal=True)


@pytest.mark.parametrize("queries", [2, 40])
def test_invariant_bits_do_not_depend_on_the_batch(any_device, queries):
    batch = Batch(any_device, [90, 2100, 7], [1, queries, 5], (2, 1), (64, 64), 64)
    options = {"causal": True, "batch_invariant": True, "return_softmax_lse": True}
    together = batch.rows(
        flash_attn_with_kvcache(batch.q, batch.k, batch.v, **batch.arguments(**options)), 1
    )
    own = {"block_table": batch.table[1:2], "cache_seqlens": 2100, "sm_margin": 1}
    alone = flash_attn_with_kvcache(batch.q[None, 1:-5], batch.k, batch.v, **own, **options)
    assert_equal([it[0] for it in alone], together)


def test_the_varlen_function_takes_pages_used_queries_and_out(any_device):
    batch = Batch(any_device, [40, 0, 21], [3, 1, 2])
    q = torch.cat([batch.q, batch.random(2, 4, 128)])
    out, offsets = torch.empty_like(q), int32(batch.offsets, any_device)
    usual = {"causal": True, "block_table": batch.table, "return_lse": True}
    ends = int32([0, 40, 40, 61], any_device)
    results = flash_attn_varlen_func(q, batch.k, batch.v, offsets, ends, 3, 40, **usual)
    batch.judge(results, 0, causal=True)
    used = {"seqused_q": int32([2, 1, 2], any_device), "seqused_k": ends.diff(), "out": out}
    found, lse = flash_attn_varlen_func(q, batch.k, batch.v, offsets, None, 3, 40, **usual, **used)
    assert found is out
    assert_equal([out[3:], lse[:, 3:]], [results[0][3:], results[1][:, 3:]])
    assert not out[[2, 3, 6, 7]].any()
    assert lse[:, [2, 3, 6, 7]].isneginf().all()
    batch.offsets[1] = 2
    batch.judge((out, lse), 0, causal=True)


def test_used_queries_on_jagged_keys(any_device):
    q, k = (torch.randn(it, 2, 64, device=any_device).bfloat16() for it in (5, 50))
    offsets, ends = int32([0, 3, 5], any_device), int32([0, 20, 50], any_device)
    out = flash_attn_varlen_func(q, k, k, offsets, ends, 3, 30, seqused_q=int32([3, 1], any_device))
    assert_equal([out[3:4]], [flash_attn_with_kvcache(q[None, 3:4], k[None, 20:], k[None, 20:])[0]])


def test_a_plain_call_with_few_queries_decodes(simulator):
    batch = Batch("cpu", [600], 1, (8, 1), page=600)
    k, v = (it[batch.table[0].long()] for it in (batch.k, batch.v))
    assert_equal(flash_attn_func(batch.q, k, v, return_lse=True), batch.check())


@pytest.mark.parametrize(
    ("name", "index", "value", "queries"),
    [
        ("block_table", (1, 2), 99, 1),
        ("block_table", (1, 0), -1, 70),
        ("cache_seqlens", 1, 81, 1),
        ("cache_seqlens", 1, -1, 70),
        ("cache_batch_idx", 1, 2, 1),
        ("cache_batch_idx", 1, -1, 70),
        ("cache_leftpad", 1, 76, 1),
        ("seqused_q", 1, 2, 1),
    ],
)
@pytest.mark.parametrize("dim", [64, 128])
def test_a_bad_index_spoils_its_sequence_and_is_reported(
    any_device, name, index, value, queries, dim
):
    batch = Batch(any_device, [75, 75], queries, (1, 1), (dim, dim))
    usual = {"cache_batch_idx": [0, 1], "cache_leftpad": [0, 0], "seqused_q": [1, 1]}
    bad = int32(usual[name], any_device) if name in usual else batch.arguments()[name].clone()
    bad[index] = value
    results = batch.attend(**{name: bad})
    with pytest.raises(ValueError, match=name.replace("cache_seqlens", "seqused_k")):
        tlx_kernels.synchronize()
    batch.judge(results, 0)
    assert all(it.isnan().all() for it in batch.rows(results, 1))


def test_falling_offsets_spoil_every_row(any_device):
    batch = Batch(any_device, [20, 20, 20], [2, 2, 2])
    results = batch.attend(cu_seqlens_q=int32([0, 4, 2, 6], any_device))
    with pytest.raises(ValueError, match=r"`cu_seqlens_q`.*offset 1 "):
        tlx_kernels.synchronize()
    assert all(it.isnan().all() for it in results)


@pytest.mark.parametrize(("keys", "positions", "name"), [(15, 99, "seqused_k"), (9, 10, "rotary")])
def test_an_append_with_no_room_writes_nothing(any_device, keys, positions, name):
    batch = Batch(any_device, [keys], 2)
    new, table, before = batch.random(1, 2, 1, 128), batch.random(positions, 8), batch.k.clone()
    out, _ = batch.attend(k=new, v=new, rotary_cos=table, rotary_sin=table)
    with pytest.raises(ValueError, match=name):
        tlx_kernels.synchronize()
    assert out.isnan().all()
    assert torch.equal(batch.k.view(torch.uint8), before.view(torch.uint8))


def test_refusals_name_the_argument(simulator):
    batch = Batch("cpu", [20])
    new, table = batch.random(1, 1, 1, 128), batch.random(30, 12)
    for name, arguments in [
        ("block_table", {"block_table": batch.table.long()}),
        ("block_table", {"block_table": batch.table[:0]}),
        ("cache_seqlens", {"cache_seqlens": None, "k": new, "v": new}),
        ("v", {"k": new}),
        ("k", {"k": new.half(), "v": new}),
        ("rotary_cos", {"k": new, "v": new, "rotary_cos": table, "rotary_sin": table}),
        ("k_descale", {"k_descale": torch.ones(1)}),
        ("out", {"out": batch.q}),
        ("qv", {"qv": new}),
    ]:
        with pytest.raises(ValueError, match=f"`{name}` of `flash_attn_with_kvcache`"):
            batch.attend(**arguments)
    with pytest.raises(ValueError, match="`v_cache`"):
        flash_attn_with_kvcache(batch.q, batch.k.to(FP8), batch.v)
    with pytest.raises(NotImplementedError, match=r"`q`.*no gradient"):
        flash_attn_with_kvcache(batch.q.requires_grad_(), batch.k, batch.v)


@pytest.mark.parametrize("appends", [False, True])
def test_compiled(any_device, appends):
    batch = Batch(any_device, [20, 7], room=1, layout="vllm")
    new = dict(zip("kv", batch.random(2, 2, 1, 1, 128), strict=True)) if appends else {}
    arguments = batch.arguments(causal=True, return_softmax_lse=True, **new)
    backend = "aot_eager" if any_device == "cpu" else "inductor"

    @torch.compile(fullgraph=True, backend=backend)
    def step(q, k, v, out):
        return flash_attn_with_kvcache(q, k, v, out=out, **arguments)[1]

    out = torch.empty_like(batch.q)
    lse = step(batch.q, batch.k, batch.v, out)
    for sequence, keys in enumerate(batch.keys):
        batch.judge((out, lse), sequence, cells=(0, keys + appends), causal=True)


@needs_gpu
def test_gpu_one_graph_serves_any_lengths_beside_another_stream():
    batch = Batch("cuda", [9000, 300, 5000], 1, (8, 2))
    lengths, graph, other = int32(batch.keys, "cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    expected = batch.check()
    with torch.cuda.graph(graph):
        results = batch.attend(cache_seqlens=lengths)
    for keys in [9000, 300, 5000], [1, 0, 4097], [7777, 299, 0]:
        lengths.copy_(int32(keys, "cuda"))
        torch.cuda.synchronize()
        for _ in range(20):
            graph.replay()
            with torch.cuda.stream(other):
                beside = batch.attend()
        torch.cuda.synchronize()
        assert_equal(beside, expected)
        for sequence, count in enumerate(keys):
            batch.judge(results, sequence, cells=(0, count))
