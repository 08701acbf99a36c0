//! The demo, run as a user runs it.

use std::fs;
use std::path::Path;
use std::process::Command;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tlx_reference::{Attention, Precision, Sizes};
use tlx_runtime::f16;

/// What the demo prints if it succeeds, or its error.
fn demo(folder: &Path, arguments: &[&str]) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_demo"));
    let output = command.args(arguments).current_dir(folder).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn file(tensors: &[(&str, Dtype, &[usize], Vec<u8>)]) -> Vec<u8> {
    let views = tensors.iter().map(|(name, dtype, shape, bytes)| {
        (name, TensorView::new(*dtype, shape.to_vec(), bytes).unwrap())
    });
    safetensors::serialize(views, None).unwrap()
}

#[test]
fn it_reports_errors_resources_and_the_ptx() {
    let folder = tempfile::tempdir().unwrap();
    let text = demo(folder.path(), &[]).unwrap();
    let simulated = ["sm_90a", "sm_100a"].map(|arch| format!("On the simulated {arch}, the"));
    assert!(
        text.contains("On GPU 0") || simulated.iter().all(|line| text.contains(line)),
        "{text}"
    );
    assert!(text.contains("float64 in 2000 of 2000 rows") && text.contains("registers"), "{text}");
    let ptx = text.split_once("The PTX is in ").unwrap().1.split_once("<arch>").unwrap().0;
    let mut files = fs::read_dir(Path::new(ptx).join("sm_100a")).unwrap();
    assert!(files.any(|file| file.unwrap().path().extension().unwrap() == "ptx"));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn it_writes_out_for_a_file() {
    let sizes = Sizes { batch: 2, heads: 2, kv_heads: 1, q_len: 33, k_len: 150, head_dim: 128 };
    let problem = Attention { causal: true, ..Attention::random(sizes, Precision::F16) };
    let bytes =
        |values: &[f64]| values.iter().flat_map(|&x| f16::from_f64(x).to_le_bytes()).collect();
    let input = file(&[
        ("q", Dtype::F16, &sizes.queries(), bytes(&problem.q)),
        ("k", Dtype::F16, &sizes.keys(), bytes(&problem.k)),
        ("v", Dtype::F16, &sizes.keys(), bytes(&problem.v)),
    ]);
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("in"), input).unwrap();
    demo(folder.path(), &["--causal", "in"]).unwrap();

    let written = fs::read(folder.path().join("out.safetensors")).unwrap();
    let out = SafeTensors::deserialize(&written).unwrap().tensor("out").unwrap();
    assert_eq!((out.dtype(), out.shape()), (Dtype::F16, &sizes.queries()[..]));
    let out =
        Vec::from_iter(out.data().as_chunks().0.iter().map(|&x| f16::from_le_bytes(x).into()));
    let no_lse = vec![0.0; sizes.rows()];
    assert!((0..sizes.rows()).all(|row| problem.judge_row(row, &out, &no_lse).out.passes()));
    let error = demo(folder.path(), &["in", "missing/out"]).unwrap_err();
    assert!(error.starts_with("error: cannot write missing/out"), "{error}");
}

#[test]
fn it_says_what_is_wrong_with_a_file() {
    let folder = tempfile::tempdir().unwrap();
    assert!(demo(folder.path(), &["in"]).unwrap_err().starts_with("error: cannot use in: No such"));
    let filled = |dtype: Dtype, byte: u8, shapes: &[&[usize]]| {
        let bytes = |shape: &[usize]| shape.iter().product::<usize>() * dtype.bitsize() / 8;
        let tensors = ["q", "k", "v"].into_iter().zip(shapes);
        file(&Vec::from_iter(tensors.map(|(name, &s)| (name, dtype, s, vec![byte; bytes(s)]))))
    };
    let zeros = |shapes: &[&[usize]]| filled(Dtype::BF16, 0, shapes);
    let header = |entry: &str| {
        let text = format!(r#"{{"q":{{"dtype":"BF16",{entry}}}}}"#);
        [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
    };
    let good: &[usize] = &[1, 4, 2, 128];
    for (contents, message) in [
        (b"q, k and v".to_vec(), "it is not a safetensors file"),
        (zeros(&[good; 3])[..500].to_vec(), "it is not a safetensors file"),
        (zeros(&[good; 2]), r#"it has no tensor `v`, only ["k", "q"]"#),
        (filled(Dtype::F32, 0, &[good; 3]), "all BF16 or all F16, not [F32, F32, F32]"),
        (filled(Dtype::F16, 0xff, &[good; 3]), "`q` holds a NaN or an infinity"),
        (zeros(&[&[4, 128], good, good]), "but `q` has [4, 128]"),
        (zeros(&[good, good, &[1, 5, 2, 128]]), "`v` should have the shape [1, 4, 2, 128]"),
        (zeros(&[&[1, 4, 3, 128], good, good]), "its 2 heads do not divide q's 3"),
        (zeros(&[&[1, 4, 2, 76][..]; 3]), "its head dim is 76"),
        (zeros(&[&[1 << 20, 1 << 20, 1024, 0][..]; 3]), "`q` is empty"),
        (zeros(&[&[0, 1 << 40, 1 << 20, 128][..]; 3]), "`q` is empty"),
        (zeros(&[good, &[1, 1 << 50, 0, 128], good]), "`k` is empty"),
        (Vec::new(), "it is not a safetensors file"),
        (u64::MAX.to_le_bytes().to_vec(), "it is not a safetensors file"),
        (header(r#""shape":[4294967296,4294967296],"data_offsets":[0,0]"#), "not a safetensors"),
        (header(r#""shape":[1,1,1,-64],"data_offsets":[0,128]"#), "not a safetensors"),
        (
            header(r#""shape":[1099511627776],"data_offsets":[0,2199023255552]"#),
            "not a safetensors",
        ),
    ] {
        fs::write(folder.path().join("in"), contents).unwrap();
        let error = demo(folder.path(), &["in"]).unwrap_err();
        assert!(error.starts_with("error: ") && error.contains(message), "{error}");
        assert!(!folder.path().join("out.safetensors").exists());
    }
    fs::File::create(folder.path().join("in")).unwrap().set_len(1 << 33).unwrap();
    assert!(demo(folder.path(), &["in"]).unwrap_err().contains("it is larger than 4 GiB"));
    assert!(demo(folder.path(), &["."]).unwrap_err().contains("it is not a regular file"));
}
