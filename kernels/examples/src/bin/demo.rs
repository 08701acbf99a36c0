//! Runs attention on the GPU, or else on the simulator for both targets, and says how exact it was.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tlx_kernels::{ARTIFACTS, Attention, KERNELS, REPORT};
use tlx_reference::{Attention as Problem, Precision, Sizes, Verdict};
use tlx_runtime::{Arch, Buffer, Device, Element, Error, bf16, f16};

/// The float64 reference takes about a second for this many pairs of a query and a key. A larger
/// problem has a sample of its rows checked.
const MOST_CHECKED_PAIRS: usize = 1 << 22;
/// The reference holds the inputs as float64, at four times their size.
const MOST_INPUT_BYTES: u64 = 4 << 30;

/// Runs attention on the GPU, or else on the simulator for both targets, and checks it against
/// float64.
#[derive(Parser)]
struct Arguments {
    /// A safetensors file of `q`, `k` and `v`, in bf16 or f16, each of shape
    /// [batch, length, heads, head_dim]. Without one, the inputs are random
    input: Option<PathBuf>,
    /// The safetensors file that gets `out`, if there is an input
    #[arg(default_value = "out.safetensors")]
    output: PathBuf,
    /// Hide later keys; the last query sees every key
    #[arg(long)]
    causal: bool,
}

fn main() -> ExitCode {
    match run(&Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(Arguments { input, output, causal }: &Arguments) -> Result<()> {
    let mut problem = match input {
        Some(path) => read(path).with_context(|| format!("cannot use {}", path.display()))?,
        None => {
            let sizes =
                Sizes { batch: 1, heads: 2, kv_heads: 2, q_len: 1000, k_len: 1000, head_dim: 128 };
            Problem::random(sizes, Precision::Bf16)
        }
    };
    problem.causal = *causal;
    let Problem { sizes, precision, .. } = problem;
    let (dtype, mask) = (format!("{precision:?}"), if *causal { "causal" } else { "no mask" });
    let (queries, keys) = (sizes.queries(), sizes.keys());
    println!("Attention: q {queries:?}, k and v {keys:?}, {}, {mask}", dtype.to_lowercase());

    let mut bytes = Vec::new();
    for device in devices()? {
        bytes = match precision {
            Precision::Bf16 => attend(&device, &problem, bf16::from_f64, bf16::to_le_bytes),
            Precision::F16 => attend(&device, &problem, f16::from_f64, f16::to_le_bytes),
        }?;
    }
    println!("\n{REPORT}\nThe PTX is in {}/<arch>/<kernel>.ptx", ptx_folder()?.display());
    if input.is_some() {
        write(output, &problem, &bytes)
            .with_context(|| format!("cannot write {}", output.display()))?;
        println!("Wrote `out` to {}", output.display());
    }
    Ok(())
}

fn devices() -> Result<Vec<Device>> {
    match Device::cuda(0) {
        Ok(gpu) => Ok(vec![gpu]),
        Err(reason @ (Error::NoGpu(_) | Error::UnsupportedGpu { .. })) => {
            println!("No GPU to run on: {reason}");
            Ok(Arch::GENERATIONS.iter().copied().map(Device::simulator).collect())
        }
        Err(error) => Err(error.into()),
    }
}

/// Runs and checks `problem`, and returns the bytes of `out`.
fn attend<T: Element + Into<f64>>(
    device: &Device,
    problem: &Problem,
    narrow: fn(f64) -> T,
    to_bytes: fn(T) -> [u8; 2],
) -> Result<Vec<u8>> {
    let (queries, keys) = (problem.sizes.queries(), problem.sizes.keys());
    let upload = |values: &[f64]| {
        Buffer::from_slice(device, &Vec::from_iter(values.iter().copied().map(narrow)))
    };
    let (q, k, v) = (upload(&problem.q)?, upload(&problem.k)?, upload(&problem.v)?);
    // Whatever the kernel leaves unwritten stays NaN, and fails the check.
    let out = Buffer::from_slice(device, &vec![narrow(f64::NAN); q.len()])?;
    let lse = Buffer::from_slice(device, &vec![f32::NAN; problem.sizes.rows()])?;

    let attention = Attention::new(q.view(&queries)?, k.view(&keys)?, v.view(&keys)?);
    let (out_view, lse_view) = (out.view(&queries)?, lse.view(&problem.sizes.lse())?);
    attention.causal(problem.causal).forward(device, out_view, lse_view)?;

    let out = out.to_vec()?;
    check(device, problem, &Vec::from_iter(out.iter().map(|&x| x.into())), &lse.to_vec()?)?;
    Ok(out.into_iter().flat_map(to_bytes).collect())
}

fn check(device: &Device, problem: &Problem, out: &[f64], lse: &[f32]) -> Result<()> {
    let rows = problem.sizes.rows();
    // An odd step meets every place in a tile.
    let sample = (0..rows).step_by((rows * problem.sizes.k_len / MOST_CHECKED_PAIRS) | 1);
    let verdicts = Vec::from_iter(sample.map(|row| problem.judge_row(row, out, lse)));
    let verdict = verdicts.iter().map(|row| row.out).fold(Verdict::default(), Verdict::and);
    let lse_error = verdicts.iter().map(|row| row.lse_error).fold(0.0, f64::max);
    let Verdict { error, plain_error, bound } = verdict;
    println!(
        "\nOn {device}, the largest error against float64 in {} of {rows} rows:",
        verdicts.len()
    );
    println!("  out  {error:.2e}  (plain attention {plain_error:.2e}, allowed {bound:.2e})");
    println!("  lse  {lse_error:.2e}");
    ensure!(verdict.passes(), "the error on {device} is more than is allowed");
    Ok(())
}

/// The build's own folder or, on another machine, a new one with the embedded PTX.
fn ptx_folder() -> Result<PathBuf> {
    if Path::new(ARTIFACTS).is_dir() {
        return Ok(ARTIFACTS.into());
    }
    let root = tempfile::Builder::new().prefix("tlx-demo-").tempdir()?.keep();
    for (name, kernel) in KERNELS {
        for bundle in kernel.bundles()? {
            let folder = root.join(bundle.arch.name());
            fs::create_dir_all(&folder)
                .and_then(|()| fs::write(folder.join(format!("{name}.ptx")), &bundle.ptx))
                .with_context(|| format!("cannot write the PTX to {}", folder.display()))?;
        }
    }
    Ok(root)
}

fn read(path: &Path) -> Result<Problem> {
    let metadata = fs::metadata(path)?;
    ensure!(metadata.is_file(), "it is not a regular file");
    ensure!(metadata.len() <= MOST_INPUT_BYTES, "it is larger than {} GiB", MOST_INPUT_BYTES >> 30);
    let bytes = fs::read(path)?;
    let file = SafeTensors::deserialize(&bytes).context("it is not a safetensors file")?;
    let tensor = |name: &str| {
        let mut names = file.names();
        names.sort_unstable();
        let tensor = file.tensor(name).ok();
        let tensor =
            tensor.with_context(|| format!("it has no tensor `{name}`, only {names:?}"))?;
        // The file's size bounds the extents of every other tensor.
        ensure!(!tensor.shape().contains(&0), "`{name}` is empty, of shape {:?}", tensor.shape());
        Ok(tensor)
    };
    let (q, k, v) = (tensor("q")?, tensor("k")?, tensor("v")?);
    let (precision, widen): (_, fn([u8; 2]) -> f64) = match [&q, &k, &v].map(TensorView::dtype) {
        [Dtype::BF16, Dtype::BF16, Dtype::BF16] => {
            (Precision::Bf16, |bytes| bf16::from_le_bytes(bytes).into())
        }
        [Dtype::F16, Dtype::F16, Dtype::F16] => {
            (Precision::F16, |bytes| f16::from_le_bytes(bytes).into())
        }
        dtypes => bail!("`q`, `k` and `v` must be all BF16 or all F16, not {dtypes:?}"),
    };
    let (&[batch, q_len, heads, head_dim], &[_, k_len, kv_heads, _]) = (q.shape(), k.shape())
    else {
        let (q, k) = (q.shape(), k.shape());
        bail!("shapes are [batch, length, heads, head_dim], but `q` has {q:?} and `k` has {k:?}");
    };
    let sizes = Sizes { batch, heads, kv_heads, q_len, k_len, head_dim };
    let values = |name: &str, tensor: &TensorView, shape: [usize; 4]| {
        let found = tensor.shape();
        ensure!(found == shape, "`{name}` should have the shape {shape:?}, not {found:?}");
        let values = Vec::from_iter(tensor.data().as_chunks().0.iter().copied().map(widen));
        ensure!(values.iter().all(|x| x.is_finite()), "`{name}` holds a NaN or an infinity");
        Ok(values)
    };
    let q = values("q", &q, sizes.queries())?;
    let (k, v) = (values("k", &k, sizes.keys())?, values("v", &v, sizes.keys())?);
    Ok(Problem::new(sizes, precision, [q, k, v]))
}

fn write(path: &Path, problem: &Problem, out: &[u8]) -> Result<()> {
    let dtype = if problem.precision == Precision::Bf16 { Dtype::BF16 } else { Dtype::F16 };
    let tensor = TensorView::new(dtype, problem.sizes.queries().into(), out)?;
    Ok(fs::write(path, safetensors::serialize([("out", tensor)], None)?)?)
}
