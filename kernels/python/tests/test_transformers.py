"""Hugging Face models on our attention, against the same models on eager attention."""

import contextvars
from collections.abc import Callable
from copy import deepcopy

import pytest
import torch
import transformers
from conftest import needs_gpu
from torch import Tensor
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
)

import tlx_kernels

OURS = tlx_kernels.register_transformers()
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.15,
}


def decoder(kind: str, device: str, **settings: object) -> PreTrainedModel:
    config = AutoConfig.for_model(kind, **TINY | {"num_key_value_heads": 1} | settings)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device).eval()


def bare(config: transformers.PreTrainedConfig, device: str) -> PreTrainedModel:
    return AutoModel.from_config(config, dtype=torch.bfloat16).to(device).eval()


def with_attention(model: PreTrainedModel, name: str) -> PreTrainedModel:
    model.set_attn_implementation(name)
    assert model.config._attn_implementation == name
    return model


def check(
    model: PreTrainedModel,
    run: Callable[[PreTrainedModel], Tensor],
    run_ours: Callable[[PreTrainedModel], Tensor] | None = None,
) -> None:
    """Against the model in float32, our error is at most twice eager attention's in bfloat16."""
    with torch.no_grad():
        plain = run(with_attention(model, "eager"))
        exact = run(deepcopy(model).float())
        found = (run_ours or run)(with_attention(model, OURS))
    error, plain_error = ((result - exact).abs().max().item() for result in (found, plain))
    assert error <= 2 * plain_error < exact.abs().max() / 4


def padded(device: str) -> tuple[Tensor, Tensor]:
    """Rows with no padding, and with padding on the left, on the right and in the middle."""
    mask = torch.ones(4, 24, dtype=torch.long, device=device)
    mask[1, :9] = mask[2, 17:] = mask[3, 5:8] = 0
    return torch.randint(64, mask.shape, device=device), mask


def test_padded_batches(any_device: str) -> None:
    (ids, mask), model = padded(any_device), decoder("llama", any_device)
    check(model, lambda it: it(ids).logits)
    check(model, lambda it: it(ids, mask).logits[mask.bool()])
    windowed = decoder("mistral", any_device, sliding_window=5)
    check(windowed, lambda it: it(ids, mask).logits[mask.bool()])
    encoder = bare(AutoConfig.for_model("bert", **TINY), any_device)
    check(encoder, lambda it: it(ids, mask).last_hidden_state)


def test_packed_batches(any_device: str) -> None:
    model, ids = decoder("llama", any_device), torch.randint(64, (1, 30), device=any_device)
    positions = torch.cat([torch.arange(n, device=any_device) for n in (7, 1, 22)])[None]
    offsets = torch.tensor([0, 7, 8, 30], dtype=torch.int32, device=any_device)

    def apart(it: PreTrainedModel) -> Tensor:
        return torch.cat([it(part).logits for part in ids.split([7, 1, 22], dim=1)], dim=1)

    check(model, apart, lambda it: it(ids, position_ids=positions, use_cache=False).logits)
    check(model, apart, lambda it: it(ids, position_ids=positions, use_cache=True).logits)
    check(model, apart, lambda it: it(ids, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits)
    check(
        model, apart, lambda it: compiled(it)(ids, position_ids=positions, use_cache=False).logits
    )


def compiled(model: PreTrainedModel) -> Callable[..., object]:
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="eager")


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_jump_in_the_positions_means_what_the_mask_says(any_device: str, kind: str) -> None:
    model, ids = decoder(kind, any_device, sliding_window=6), padded(any_device)[0][:1, :20]
    positions = torch.tensor([[*range(10), *range(50, 60)]], device=any_device)
    ones = torch.ones_like(ids)
    for mask, use_cache in [(ones, True), (ones, False), (None, True), (None, False)]:
        inputs = {"attention_mask": mask, "position_ids": positions, "use_cache": use_cache}
        check(model, lambda it, inputs=inputs: it(ids, **inputs).logits)


def test_the_mask_tells_what_is_causal(any_device: str) -> None:
    ids = torch.randint(2, 64, (1, 20), device=any_device)
    sizes = {
        f"{side}_{name}": 2
        for side in ("encoder", "decoder")
        for name in ("layers", "attention_heads")
    }
    sizes |= {"d_model": 64, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "num_experts": 2}
    nllb = bare(AutoConfig.for_model("nllb-moe", vocab_size=64, init_std=0.1, **sizes), any_device)
    check(nllb, lambda it: it(ids[:, :9], decoder_input_ids=ids).last_hidden_state)
    clap = transformers.ClapTextModel(transformers.ClapTextConfig(**TINY, initializer_factor=5.0))
    check(clap.to(any_device, torch.bfloat16).eval(), lambda it: it(ids).last_hidden_state)


def test_the_mask_tells_the_window(any_device: str) -> None:
    ids = torch.randint(2, 64, (1, 20), device=any_device)
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    experts |= {"shared_expert_intermediate_size": 16, "experts_implementation": "eager"}
    for windowed in (True, False):
        qwen = decoder(
            "qwen2_moe", any_device, sliding_window=6, use_sliding_window=windowed, **experts
        )
        check(qwen, lambda it: it(ids).logits)
    side = TINY | {"num_key_value_heads": 1, "head_dim": 32, "sliding_window": 6}
    side |= {"query_pre_attn_scalar": 32}
    config = transformers.T5GemmaConfig(
        encoder=side, decoder=side, vocab_size=64, initializer_range=0.15
    )
    t5gemma = bare(config, any_device)
    check(t5gemma, lambda it: it(ids, decoder_input_ids=ids).encoder_last_hidden_state)


@pytest.mark.usefixtures("simulator")
def test_a_window_counts_the_padding() -> None:
    model, ids = decoder("gemma3_text", "cpu", head_dim=32, sliding_window=6), padded("cpu")[0]
    ids, mask = ids[:1, :20], torch.tensor([[1] * 8 + [0] * 5 + [1] * 7])
    for wrap in lambda it: it, compiled:
        check(
            model,
            lambda it: it(ids, mask).logits[mask.bool()],
            lambda it, wrap=wrap: wrap(it)(ids, mask, use_cache=False).logits[mask.bool()],
        )

    def after_a_prompt(it: PreTrainedModel) -> Tensor:
        cache = it(ids[:, :13], mask[:, :13]).past_key_values
        return it(ids[:, 13:14], mask[:, :14], past_key_values=cache).logits

    check(model, after_a_prompt)
    check(model, lambda it: it(ids[:, :13], mask[:, :13]).logits)


@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize("wrap", [lambda it: it, compiled], ids=["eager", "compiled"])
def test_offsets_beside_a_padding_mask(any_device: str, padding: int, wrap) -> None:
    model, ids = decoder("llama", any_device), padded(any_device)[0][:1, : 20 + padding]
    offsets = torch.tensor([0, 7, 20], dtype=torch.int32, device=any_device)
    mask = (torch.arange(20 + padding, device=any_device) < 20)[None]
    inputs = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "use_cache": False}
    check(
        model,
        lambda it: torch.cat([it(part).logits for part in (ids[:, :7], ids[:, 7:20])], dim=1),
        lambda it: wrap(it)(ids, mask, **inputs).logits[:, :20],
    )


@pytest.mark.parametrize("use_cache", [False, True])
def test_compiled_windows_on_packed_batches(any_device: str, use_cache: bool) -> None:
    model, ids = decoder("mistral", any_device, sliding_window=6), padded(any_device)[0][:1]
    positions = torch.tensor([[*range(9), *range(15)]], device=any_device)
    check(
        model,
        lambda it: it(ids, position_ids=positions, use_cache=False).logits,
        lambda it: compiled(it)(ids, position_ids=positions, use_cache=use_cache).logits,
    )


def test_gradients_of_a_padded_batch(any_device: str) -> None:
    ids, mask = padded(any_device)

    @torch.enable_grad()
    def gradient(it: PreTrainedModel) -> Tensor:
        loss = it(ids, mask).logits[mask.bool()].float().logsumexp(-1).sum()
        return torch.autograd.grad(loss, it.get_input_embeddings().weight)[0]

    check(decoder("llama", any_device), gradient)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_generation(any_device: str, cache: str, kind: str) -> None:
    ids, mask = padded(any_device)
    settings = transformers.GenerationConfig(
        max_new_tokens=3,
        cache_implementation=cache,
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
        pad_token_id=0,
    )

    def logits(it: PreTrainedModel) -> Tensor:
        # One token is allowed, so that every model takes the same path.
        result = it.generate(
            ids[:2], settings, attention_mask=mask[:2], prefix_allowed_tokens_fn=lambda *_: [5]
        )
        return torch.stack(result.logits)

    check(decoder(kind, any_device, **{"sliding_window": 6} if kind == "mistral" else {}), logits)


def test_a_graph_decodes_with_a_static_cache(any_device: str) -> None:
    ids, mask = (tensor[:2] for tensor in padded(any_device))

    def step(it: PreTrainedModel, wrap=lambda it: it) -> Tensor:
        cache = transformers.StaticCache(it.config, 30)
        it(ids[:, :-1], mask[:, :-1], past_key_values=cache)
        # As in `generate`, the mask is made outside the graph.
        embeds = torch.empty(2, 1, 0, dtype=it.dtype, device=any_device)
        made = transformers.masking_utils.create_masks_for_generate(it.config, embeds, mask, cache)
        return wrap(it)(ids[:, -1:], made, past_key_values=cache).logits

    check(decoder("llama", any_device), step, lambda it: step(it, compiled))


def test_a_callers_own_matrix(any_device: str) -> None:
    model, ids = decoder("llama", any_device), padded(any_device)[0][:1]
    visible = (torch.rand(1, 1, 24, 24) < 0.5).logical_or(torch.eye(24)).to(any_device)

    def added(it: PreTrainedModel) -> Tensor:
        return it(ids, torch.where(visible, 0, torch.finfo(it.dtype).min).to(it.dtype)).logits

    check(model, added)
    check(model, added, lambda it: it(ids, visible).logits)


def test_a_mask_is_a_matrix_only_for_those_who_compute_with_it() -> None:
    model, (_, padding) = decoder("mistral", "cpu", sliding_window=6), padded("cpu")
    eager, ours = (
        transformers.masking_utils.create_sliding_window_causal_mask(
            with_attention(model, name).config, torch.empty(4, 24, 0), padding, None
        )
        for name in ("eager", OURS)
    )
    assert ours.to("cpu", torch.float32) is ours
    assert ours.to("meta").device.type == "meta"
    assert (ours.shape, ours.dtype, ours.matrix) == (eager.shape, eager.dtype, None)
    for use in [
        lambda it: torch.ones(()) + it,
        lambda it: torch.cat([it, it[..., :2]], -1),
        lambda it: it == 0,
        lambda it: it.to(torch.float64).clamp(min=-1),
    ]:
        assert use(ours).equal(use(eager))


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_continuous_batching(any_device: str, kind: str, monkeypatch) -> None:
    # The simulator belongs to this thread, and transformers generates on another.
    manager, context = transformers.ContinuousBatchingManager, contextvars.copy_context()
    loop = manager._run_generation_loop
    monkeypatch.setattr(manager, "_run_generation_loop", lambda it: context.run(loop, it))
    own = {"sliding_window": 6, "num_local_experts": 4, "experts_implementation": "eager"}
    model = decoder(kind, any_device, **own if kind == "gpt_oss" else {})
    prompts = [torch.randint(64, (length,)).tolist() for length in (3, 21, 9)]
    settings = transformers.GenerationConfig(max_new_tokens=12, eos_token_id=-1)
    sizes = {"block_size": 8, "num_blocks": 32, "max_batch_tokens": 16, "return_logprobs": True}
    sizes = transformers.ContinuousBatchingConfig(**sizes)
    with monkeypatch.context() as patch:
        # Reading a mask would wait for the GPU in each step.
        patch.delattr("tlx_kernels._model_mask._read_parts")
        done = with_attention(model, OURS).generate_batch(prompts, settings, sizes)
    assert [len(it.generated_tokens) for it in done.values()] == [12] * 3

    def in_one_pass(it: PreTrainedModel) -> Tensor:
        def of(request) -> Tensor:
            ids = torch.tensor(request.prompt_ids + request.generated_tokens, device=any_device)
            chances = it(ids[None]).logits[0, -13:-1].float().log_softmax(-1)
            return chances.gather(1, ids[-12:, None])[:, 0].cpu()

        return torch.stack([*map(of, done.values())])

    check(model, in_one_pass, lambda _: torch.tensor([it.logprobs for it in done.values()]))


def test_the_paged_name_without_pages(any_device: str) -> None:
    ids, mask = (tensor[:2] for tensor in padded(any_device))
    positions = torch.arange(24, device=any_device)[None] % 12
    llama = decoder("llama", any_device)
    encoder = bare(AutoConfig.for_model("bert", **TINY), any_device)
    for model, inputs in [
        (llama, {}),
        (llama, {"attention_mask": mask}),
        (llama, {"position_ids": positions, "use_cache": False}),
        (encoder, {}),
        (encoder, {"attention_mask": mask}),
    ]:
        plain, paged = (
            with_attention(model, name)(ids, **inputs)[0] for name in (OURS, f"paged|{OURS}")
        )
        assert paged.equal(plain)


@pytest.mark.usefixtures("simulator")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_offsets_are_judged_again_when_they_or_the_padding_change(mode) -> None:
    model = with_attention(decoder("llama", "cpu", num_hidden_layers=1), OURS)

    def run(real: int) -> None:
        at = torch.arange(8)[None]
        model(at, at < real, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)

    with mode():
        offsets = torch.tensor([0, 3, 6], dtype=torch.int32)
        for _ in range(2):
            run(6)
            with pytest.raises(ValueError, match="must span"):
                run(7)
        offsets[2] = 7
        run(7)

        # Fewer queries than keys are judged with no mask, so by the offsets alone.
        q, k = torch.ones(2, 1, 2, 8, 64).bfloat16()
        lengths = {"cu_seq_lens_q": torch.tensor([0, 2, 4]), "cu_seq_lens_k": offsets}
        arguments = torch.nn.Module(), q[:, :, :4], k, k, None
        with pytest.raises(ValueError, match="must span"):
            AttentionInterface()[OURS](*arguments, **lengths)
        offsets[2] = 8
        AttentionInterface()[OURS](*arguments, **lengths)


def test_soft_caps_and_dropout(any_device: str) -> None:
    ids = padded(any_device)[0][:1]
    capped = decoder("gemma2", any_device, head_dim=32, attn_logit_softcapping=0.25)
    # SDPA ignores the cap, and so shows that it matters here.
    exact, plain, ignoring, found = (
        with_attention(deepcopy(capped).to(dtype), name)(ids).logits
        for name, dtype in [
            ("eager", torch.float32),
            ("eager", torch.bfloat16),
            ("sdpa", torch.float32),
            (OURS, torch.bfloat16),
        ]
    )
    error, plain_error, gap = ((it - exact).abs().max() for it in (found, plain, ignoring))
    assert error <= 2 * plain_error < gap
    dropping = with_attention(decoder("llama", any_device, attention_dropout=0.5), OURS)
    assert not torch.equal(dropping.eval()(ids).logits, dropping.train()(ids).logits)


@pytest.mark.usefixtures("simulator")
def test_what_we_lack_is_refused() -> None:
    ids, _ = padded("cpu")
    llama, ids = with_attention(decoder("llama", "cpu"), OURS), ids[:1]
    layer = type("Remote", (torch.nn.Module,), {"is_causal": True})()
    with pytest.raises(NotImplementedError, match="`attention_mask`"):
        AttentionInterface()[OURS](layer, *torch.ones(3, 1, 2, 24, 64).bfloat16(), None)
    at, offsets = torch.arange(24)[None], torch.tensor([0, 7, 20])
    for name, inputs in [
        ("position_ids", {"position_ids": at % 12, "attention_mask": at >= 0}),
        ("position_ids", {"position_ids": at - (at > 12) * 5}),
        ("cu_seq_lens_k", {"cu_seq_lens_q": offsets}),
        (
            "cu_seq_lens_q",
            {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "attention_mask": at >= 4},
        ),
    ]:
        with pytest.raises(ValueError, match=f"argument `{name}`"):
            llama(ids, **inputs)


@pytest.mark.usefixtures("simulator")
def test_a_pretrained_model_on_the_simulated_blackwell() -> None:
    ids = AutoTokenizer.from_pretrained(PRETRAINED)(
        "A kernel that hangs on a card should say which barrier it waits on.", return_tensors="pt"
    ).input_ids
    model = AutoModelForCausalLM.from_pretrained(
        PRETRAINED, dtype=torch.bfloat16, attn_implementation=OURS
    )
    check(model, lambda it: it(ids).logits)

    # The other layers' rounding hides most of attention's, so now attention alone is in bfloat16.
    def logits(name: str, dtype: torch.dtype) -> Tensor:
        def attend(layer: object, *args: Tensor, **extras: object) -> tuple[Tensor, None]:
            qkv = (tensor.to(dtype) for tensor in args[:3])
            return AttentionInterface()[name](layer, *qkv, args[3], **extras)[0].float(), None

        AttentionInterface.register("narrowed", attend)
        AttentionMaskInterface.register("narrowed", AttentionMaskInterface()[name])
        with torch.no_grad():
            return with_attention(model.float(), "narrowed")(ids).logits

    exact = logits("sdpa", torch.float32)
    ours, plain = (logits(name, torch.bfloat16) - exact for name in (OURS, "sdpa"))
    print(f"largest error in a logit: ours {ours.abs().max():.3f}, SDPA {plain.abs().max():.3f}")
    assert ours.abs().max() <= 2 * plain.abs().max()


@needs_gpu
def test_gpu_a_compiled_llama_learns_as_it_does_on_sdpa() -> None:
    sizes = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.02}
    first = decoder("llama", "cuda", **sizes).float().train()
    # Each row repeats a phrase of its own, which only attention can recall.
    batches = torch.randint(64, (50, 16, 8), device="cuda").repeat(1, 1, 40)

    def losses(model: Callable[..., object], parameters: list[Tensor]) -> Tensor:
        optimiser, curve = torch.optim.AdamW(parameters, lr=1e-3), []
        for ids in batches:
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(ids, labels=ids, use_cache=False).loss
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            curve.append(loss.detach())
        return torch.stack(curve)

    ours, theirs = (with_attention(deepcopy(first), name) for name in (OURS, "sdpa"))
    expected = losses(theirs, list(theirs.parameters()))
    found = losses(torch.compile(ours, fullgraph=True), list(ours.parameters()))
    gap = ((found - expected) / expected).abs().max()
    print(f"loss {expected[0]:.3f} to {expected[-1]:.3f}, ours {found[-1]:.3f}; gap {gap:.2%}")
    assert expected[-1] < 0.9 * expected[0]
    assert gap < 0.01
