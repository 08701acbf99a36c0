# Each target does its own set-up, given Rust, Python 3 and a C compiler. What it fetches goes to .tools.

PYTHON ?= python3

# Driver 580 loads this ptxas's cubins. codegen/src/build/tools.rs advises the same versions.
PTXAS := nvidia-cuda-nvcc==13.5.37
NVDISASM := nvidia-cuda-nvdisasm==13.5.76
# codegen/src/llvm/loader.rs accepts the same releases.
LLVMS := 22 23
LLVM_PREFIX := .tools/llvm
MATURIN := maturin==1.16.0
LINTERS := mypy==2.4.1 ruff==0.17.5
PEERS := "flash-attn-4[cu13]==4.0.0b43" nvidia-cudnn-frontend==1.18.0
TEST_PACKAGES := numpy psutil pytest==9.2.0 ring-flash-attn==0.1.8 torch==2.11.0 transformers==5.17.0

VENV := $(CURDIR)/.tools/python
PIP_INSTALL := "$(VENV)/bin/python" -m pip install --quiet --no-compile --disable-pip-version-check
IN_VENV := VIRTUAL_ENV="$(VENV)" PATH="$(VENV)/bin:$$PATH"
# Idle threads of OpenMP spin, on cores that other tests need.
PYTEST := cd kernels/python && $(IN_VENV) OMP_NUM_THREADS=1 PYTHONPATH="$$PWD" python -m pytest
NVIDIA_STAMP := .tools/$(subst ==,-,$(PTXAS)-$(NVDISASM))

# Runs two targets at once, since much of each keeps only one core busy. The second's output comes last.
side_by_side = +$(MAKE) $(2) > .tools/$@.log 2>&1 & \
	$(MAKE) $(1); first=$$?; wait $$!; second=$$?; cat .tools/$@.log; [ $$first$$second = 00 ]

# Python compiles the modules that get imported, once, where pip would compile all of PyTorch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: gallery demo test test-set-up test-build test-rust test-packages test-python lint lint-rust lint-python calibration candle comparison conformance explorer installs how-to variants llvms models mutants random random-variants random-bundle staging sweep wheel gpu-bundle race race-bundle sizes tools
.NOTPARALLEL:

# Attention on the GPU, or else on the simulator. ARGS go to the program.
demo: tools
	cargo run -p tlx-examples --bin demo -- $(ARGS)

test: test-set-up
	$(call side_by_side,test-rust,-o test-build -o test-packages test-python)

test-set-up: tools
	$(call side_by_side,test-build,test-packages)

# Python's tests take their extension and a variant from this build, where maturin would start anew.
test-build: tools
	cargo build --workspace --lib --bins --examples --tests --message-format json-render-diagnostics > .tools/build.json
	cp target/debug/libtlx_kernels_native.so kernels/python/tlx_kernels/_native.abi3.so

test-rust: tools
	cargo test --workspace --no-fail-fast

test-python: test-build test-packages
	export TLX_HOW_TO="$$(grep -o '/[^"]*/tlx-tests-[0-9a-f]*/out' .tools/build.json | tail -1)/tlx" && $(PYTEST)

lint: tools
	$(call side_by_side,lint-rust,lint-python)

# clippy sees every launcher, however few kernels are compiled, and those few need no fast compiler.
lint-rust: tools
	cargo fmt --all --check
	TLX_KERNELS='sm_90a/*gemm,*prepare_bf16_d64' cargo clippy --workspace --all-targets \
		$(foreach crate,tlx tlx-codegen tlx-ir,--config profile.dev.package.$(crate).opt-level=0) \
		--features tlx-tests/every-variant -- -D warnings

# mypy needs torch for its types.
lint-python: test-packages
	$(IN_VENV) ruff check
	$(IN_VENV) ruff format --check
	cd kernels/python && $(IN_VENV) mypy tlx_kernels bench

# TLX's and FlashAttention-4's kernels on the simulator, and pairs of TLX's and ours. ARGS may name the tests to run.
conformance: test-packages
	PYTHON="$(PYTHON)" tests/conformance/run $(ARGS)

# The next two need the kernels that `make conformance` has compiled.
# target/calibration, for comparing the timing model with a GPU.
calibration: tools
	cargo run --quiet -p tlx-estimates --example estimates -- calibration target/calibration

# Estimates for sm_100a, of our kernels beside TLX's and FlashAttention-4's. ARGS may be --opcodes.
comparison: tools
	cargo run --quiet -p tlx-estimates --example estimates -- comparison $(ARGS)

# Clicks through the page of `cargo tlx explore`. It needs `chromium` on the path, or CHROMIUM.
explorer: tools
	cargo test -p cargo-tlx --test manual_crate -- --ignored browser

# Random tile programs, against a plain evaluation. ARGS="COUNT FIRST_SEED"; 1000 from 0 by default.
random: tools
	cargo run --quiet -p tlx-random -- $(ARGS)

# 2,000 random Rust programs, as plain Rust and as kernels, in batches. ARGS="COUNT FIRST_SEED" runs one batch.
staging:
	for batch in $(if $(ARGS),"$(ARGS)",$(foreach first,0 500 1000 1500,"500 $(first)")); do \
		STAGING="$$batch" cargo test --quiet -p tlx-staging -- --nocapture || exit; done

# target/random-bundle: the step of the GPU bundle that runs 2,000 of them on a card, by itself.
random-bundle: tools
	$(PYTHON) tests/gpu-bundle/pack.py target/random-bundle random

# With each LLVM that we accept, builds every shipped kernel, and simulates attention, the compiler's
# cases and random programs. It needs micromamba. ARGS go to the tests.
llvms: tools $(LLVMS:%=$(LLVM_PREFIX)-%/ready)
	set -e; for release in $(LLVMS); do \
		export TLX_LLVM="$$(realpath $(LLVM_PREFIX)-$$release)/lib/libLLVM.so.$$release.1"; \
		cargo test -p tlx-compiler-tests -p tlx-tests --test machine_code --test cases --test attention -- $(ARGS); \
		cargo run --quiet -p tlx-random -- 500; \
	done

# Random attention problems on both simulated targets. ARGS="COUNT FIRST_SEED"; 500 from 0 by default.
sweep: tools
	SWEEP="$(ARGS)" cargo test -p tlx-tests --test attention -- --ignored ::many_

# What a new user does, outside the checkout: the manual's shell samples on a clone of the last commit,
# and the packaged crates. ARGS may name the tests to run.
installs: tools
	cargo test -p cargo-tlx --test manual_crate -- --ignored --test-threads 1 --nocapture installs::$(ARGS)

# Each variant through each pipeline; and the how-to's crate, by itself and from PyTorch. It follows
# `make test`.
variants: how-to
	cargo test -p tlx-tests --features every-variant --test variants -- --nocapture every_variant
	cargo test -p cargo-tlx --test manual_crate -- --ignored variant::
	export TLX_HOW_TO="$(CURDIR)/target/how-to/kernels" && $(PYTEST) tests/test_variants.py

# Every model type of transformers, made tiny, against eager attention. ARGS may be --compile, and types.
models: test-build test-packages
	cd kernels/python && $(IN_VENV) OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 PYTHONPATH="$$PWD:$$PWD/tests" python -m models $(ARGS)

# The crate for candle, with the kernels that its tests need. ARGS go to cargo.
candle: export TLX_KERNELS := *guard*,*merge*,*_bf16_d64*,alibi*_bf16_d128*,mixture*_bf16_d128*
candle: tools
	cd kernels/candle && cargo fmt --check && set -- --target-dir ../../target/candle $(ARGS) && \
		cargo clippy --all-targets "$$@" -- -D warnings && cargo test "$$@" && cargo run --example train "$$@"

# Builds and tests the variants of kernels/examples/gallery, and exports them to target/gallery.
gallery: tools
	cargo test -p tlx-examples --features gallery --test gallery
	cargo tlx build -p tlx-examples --features gallery --out target/gallery
	cargo tlx report -p tlx-examples --features gallery --check

# Builds 200 random variants at three head dims for both cards, and checks some on the simulator.
# ARGS="[--training] COUNT FIRST_SEED"; --training leaves out decode, and the passes that are only faster ways.
random-variants: tools
	cargo run -p tlx-random-variants -- $(ARGS)

# The crate of docs/variants.md in target/how-to, and its bundles in target/how-to/kernels.
how-to: tools
	rm -rf target/how-to
	cargo tlx new target/how-to
	cp Cargo.lock target/how-to
	cd target/how-to && CARGO_TARGET_DIR=../how-to-build ../debug/cargo-tlx tlx build --out kernels

# Breaks each barrier, fence and wait of the attention kernels in turn; the simulator must notice.
mutants: tools
	cargo test -p tlx-faults --test mutants -- --ignored --nocapture

wheel: tools
	$(PIP_INSTALL) $(MATURIN)
	rm -f target/wheels/tlx_kernels-*.whl
	$(IN_VENV) maturin build --release --strip -m kernels/python/Cargo.toml --out target/wheels

# target/gpu-bundle, for a machine that has a GPU but no Rust.
gpu-bundle: wheel how-to
	$(PYTHON) tests/gpu-bundle/pack.py target/gpu-bundle

# Times our attention beside its peers' on this machine's GPU. ARGS go to race.py.
race: wheel test-packages
	$(PIP_INSTALL) $(PEERS)
	$(PIP_INSTALL) --force-reinstall --no-deps target/wheels/tlx_kernels-*.whl
	$(IN_VENV) python kernels/python/bench/race/race.py --ours kernels/python/bench/ours.py $(ARGS)

# .race, which does so on a Hopper card whose machine has no network. ARGS may be a seed for the lengths.
race-bundle:
	kernels/python/bench/race/prepare .race $(ARGS)

# ARGS=--functions lists what is counted.
sizes:
	cargo run --quiet -p tlx-sizes -- $(ARGS)

# ptxas and nvdisasm, in .tools/bin.
tools: $(NVIDIA_STAMP)

test-packages: .tools/python/bin/pip
	$(PIP_INSTALL) $(LINTERS) $(TEST_PACKAGES)

$(NVIDIA_STAMP): | .tools/python/bin/pip
	rm -rf .tools/wheels
	$(PIP_INSTALL) --no-deps --target .tools/wheels $(PTXAS) $(NVDISASM)
	mkdir -p .tools/bin
	cd .tools/wheels/nvidia/cu13/bin && mv ptxas nvdisasm "$(CURDIR)/.tools/bin"
	rm -r .tools/wheels
	@# Kernels that were built without ptxas must be built again.
	touch codegen/build.rs $@

$(LLVM_PREFIX)-%/ready:
	micromamba create --quiet --yes --prefix "$(abspath $(@D))" --channel conda-forge libllvm$*
	touch $@

.tools/python/bin/pip:
	$(PYTHON) -m venv .tools/python
